// Moves rows from one cache to another, converting them if need be. Reading is a spelling of this.
#pragma once

#include <cstddef>

#include "cache/latent_cache.h"
#include "cuda/queue.h"

namespace latentops {

struct RowCopy {
  CacheParts source{};
  const Tensor* source_slots = nullptr;
  CacheParts target{};
  const Tensor* target_slots = nullptr;  // null for 0, 1, and so on
  Reorder reorder = Reorder::none;
};

namespace cpu {
size_t row_copy_workspace(const RowCopy& copy, int threads);
void copy_rows(const RowCopy& copy, const Context& context);
}  // namespace cpu

namespace cuda {
void copy_rows(const RowCopy& copy, Queue& queue);
}

inline Cost cost_of(const RowCopy& copy) {
  const int64_t bytes = copy.source.latent.stored_bytes() + copy.source.rope.stored_bytes() +
                        copy.target.latent.stored_bytes() + copy.target.rope.stored_bytes();
  return {.bytes = static_cast<double>(bytes * copy.source_slots->elements())};
}

// Gives an operator the copy as its kernel on every back end.
template <auto kAsCopy, class Args>
void add_row_copy_kernels(Schema<Args>& schema) {
  schema.cost([](const Args& args) { return cost_of(kAsCopy(args)); });
  schema.kernel(
      DeviceType::cpu,
      [](const Args& args, const Context& context) { cpu::copy_rows(kAsCopy(args), context); },
      [](const Args& args, const Context& context) {
        return cpu::row_copy_workspace(kAsCopy(args), context.threads);
      });
#ifdef LATENTOPS_HAS_CUDA
  cuda::add_kernel(
      schema, [](const Args& args, cuda::Queue& queue) { cuda::copy_rows(kAsCopy(args), queue); });
#endif
}

}  // namespace latentops
