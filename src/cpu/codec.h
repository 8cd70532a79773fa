// The kernels that decode stored rows, and the one that stores rows with a scale for each group.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/dispatch.h"
#include "cpu/rows.h"

namespace latentops::cpu {

// A decoded row is written in whole vectors, so its buffer is a multiple of this many values long.
// What is written past the row's end is zero.
inline constexpr int64_t kDecodeStep = 32;

enum class Scaling {
  none,     // A boolean decodes as a mask's term: 0 for true, and -infinity for false.
  columns,  // (stored - offset[d]) * factor[d]
  groups,   // stored * the scale of its group
};

struct DecodeJob {
  const std::byte* const* from = nullptr;  // contiguous rows at any address; null gives zeros
  int count = 0;
  int64_t first = 0;  // column; a multiple of kDecodeStep and of a group
  int64_t width = 0;
  const float* factor = nullptr;  // these two are padded with zeros as a decoded row is
  const float* offset = nullptr;
  const std::byte* const* scales = nullptr;
  int64_t group_width = 0;  // for fp32 scales, a multiple of kDecodeStep or the whole width
  int64_t body_width = 0;   // for byte scales: the columns from this one on are bf16
  std::byte* to = nullptr;
  int64_t to_stride = 0;  // in bytes
};

using DecodeRows = void (*)(const DecodeJob& job);

struct CodecKernels {
  // To fp32, or to bf16 in the sets whose matrix kernels multiply that.
  DecodeRows (*decode)(DType from, Scaling scaling, DType to);
  // The same from e4m3 with e8m0 scales, or from e2m1 with e4m3 scales. Widths are whole steps.
  DecodeRows (*decode_byte_scaled)(DType from, DType to);
  // From fp32, to int8, e4m3 or e2m1.
  StoreRows (*quantise_groups)(DType to);
};

}  // namespace latentops::cpu
