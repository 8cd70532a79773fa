// One row of a cache at a time, in float64: what the reference kernels read and write caches with.
#pragma once

#include "core/elements.h"
#include "rows/layout.h"

namespace latentops {

// A negative slot reads zeros, and skips a write.
Row read_slot(const RowSource& part, int64_t slot, int64_t head = 0);
void write_slot(const RowSource& part, int64_t slot, const Row& values, int64_t head = 0);

// The bytes of a row and its group scales, between parts that encode alike.
void copy_stored(const RowSource& source, int64_t from, const RowSource& target, int64_t to);

}  // namespace latentops
