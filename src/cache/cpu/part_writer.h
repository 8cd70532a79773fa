#pragma once

#include <cstdint>

#include "cache/layout.h"
#include "core/arena.h"
#include "cpu/rows.h"

namespace latentops::cpu {

// Encodes rows and stores them in one part of a cache. Threads may share one.
class PartWriter {
 public:
  PartWriter(const CachePart& part, int64_t heads, Arena& arena);

  // Whether there is a kernel for such rows. Any part takes fp32, but a tiled one has no norm.
  static bool takes(const CachePart& part, DType from);

  // Picks the kernel for rows of type `from`, and makes fp32 tables of the scales and offsets.
  void prepare(const RowKernels& kernels, DType from, bool normalises, bool stream);

  bool streams() const { return mode_ != StoreMode::cached; }

  // Points row r of the job at slots[r], unless that is negative.
  void locate(int count, const int64_t* slots, int64_t head, StoreJob& job) const {
    const CacheLayout layout = part_.layout;
    job.width = part_.width;
    job.mode = mode_;
    job.chunk_stride = layout.chunk_stride;
    job.scale = scale_ + head * table_pitch_;
    job.offset = offset_ + head * table_pitch_;
    if (part_.width == 0) {
      std::fill_n(job.to.begin(), count, nullptr);
    } else if (layout.page_stride == layout.page_size * layout.row_stride) {
      std::byte* const first = layout.data + head * layout.head_stride;
#pragma GCC unroll 4
      for (int r = 0; r < count; ++r)
        job.to[r] = slots[r] < 0 ? nullptr : first + slots[r] * layout.row_stride;
    } else {
      for (int r = 0; r < count; ++r)
        job.to[r] = slots[r] < 0 ? nullptr : layout.row(slots[r], head);
    }
    if (part_.tiles) locate_scales(count, slots, job);
  }

  void store(StoreJob& job, int first, int count) const { store_(job, first, count); }

 private:
  void locate_scales(int count, const int64_t* slots, StoreJob& job) const;

  const CachePart& part_;
  StoreMode mode_ = StoreMode::cached;
  StoreRows store_ = nullptr;
  int64_t table_size_ = 0;
  int64_t table_pitch_ = 0;  // from one head's scales to the next's
  float* scale_ = nullptr;
  float* offset_ = nullptr;
};

}  // namespace latentops::cpu
