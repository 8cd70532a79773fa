#pragma once

#include "latentops/simd/memory.h"
#include "weights/cpu/kernels.h"

LATENTOPS_ISA_BEGIN

// Says where to prefetch. It runs a fixed distance ahead of the block that is being read, and at
// the end of a strip goes on into the next, which the hardware could not guess.
class Lookahead {
 public:
  explicit Lookahead(const weights::StripJob& job)
      : strip_(&job.strip),
        next_(job.next.count >= job.strip.count ? &job.next : &job.strip),
        panel_bytes_(job.layout.bytes()),
        step_(job.layout.mean_block_bytes()),
        offset_(kDistance < panel_bytes_ ? kDistance : panel_bytes_) {}

  // Call it before each block.
  LATENTOPS_INLINE void wrap() {
    if (offset_ < panel_bytes_) [[likely]]
      return;
    offset_ -= panel_bytes_;
    strip_ = next_;
  }
  LATENTOPS_INLINE void advance() { offset_ += step_; }
  LATENTOPS_INLINE const std::byte* in_panel(unsigned number) const {
    return bytes_after(strip_->panels[number], offset_);
  }

  static constexpr int64_t kDistance = 3072;

 private:
  const weights::Strip* strip_;
  const weights::Strip* next_;
  int64_t panel_bytes_;
  int64_t step_;
  int64_t offset_;
};

LATENTOPS_ISA_END
