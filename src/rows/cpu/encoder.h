#pragma once

#include <cstdint>

#include "core/arena.h"
#include "rows/cpu/float_rows.h"
#include "rows/layout.h"

namespace latentops::cpu {

// Encodes rows and stores them where a RowSource will read them. Threads may share one.
class RowEncoder {
 public:
  RowEncoder(const RowSource& target, int64_t heads, Arena& arena);

  // Whether there is a kernel for such rows. Any target takes fp32, but one with group scales has
  // no norm.
  static bool takes(const RowSource& target, DType from);

  // Picks the kernel for rows of type `from`, and makes fp32 tables of the scales and offsets.
  void prepare(const RowKernels& kernels, DType from, bool normalises, bool stream);

  bool streams() const { return mode_ != StoreMode::cached; }

  // Points row r of the job at slots[r], unless that is negative.
  void locate(int count, const int64_t* slots, int64_t head, StoreJob& job) const {
    const CacheLayout layout = target_.layout;
    job.width = target_.width;
    job.mode = mode_;
    job.chunk_stride = layout.chunk_stride;
    job.scale = scale_ + head * table_pitch_;
    job.offset = offset_ + head * table_pitch_;
    if (target_.width == 0) {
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
    if (target_.groups) locate_scales(count, slots, job);
  }

  void store(StoreJob& job, int first, int count) const { store_(job, first, count); }

 private:
  void locate_scales(int count, const int64_t* slots, StoreJob& job) const;

  const RowSource& target_;
  StoreMode mode_ = StoreMode::cached;
  StoreRows store_ = nullptr;
  int64_t table_size_ = 0;
  int64_t table_pitch_ = 0;  // from one head's scales to the next's
  float* scale_ = nullptr;
  float* offset_ = nullptr;
};

}  // namespace latentops::cpu
