// Moves rows from one cache to another, converting them if need be.
#pragma once

#include <cstddef>

#include "cache/latent_cache.h"

namespace latentops::cpu {

struct RowCopy {
  CacheParts source{};
  const Tensor* source_slots = nullptr;
  CacheParts target{};
  const Tensor* target_slots = nullptr;  // null for 0, 1, and so on
  Reorder reorder = Reorder::none;
};

size_t row_copy_workspace(const RowCopy& copy, int threads);
void copy_rows(const RowCopy& copy, const Context& context);

}  // namespace latentops::cpu
