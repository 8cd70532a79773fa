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

template <auto kAsCopy, class Args>
struct AsRowCopy {
  static void run(const Args& args, const Context& context) {
    cpu::copy_rows(kAsCopy(args), context);
  }
  static size_t workspace(const Args& args, int threads) {
    return cpu::row_copy_workspace(kAsCopy(args), threads);
  }
  static void run_on_cuda(const Args& args, cuda::Queue& queue) {
    cuda::copy_rows(kAsCopy(args), queue);
  }
};

// Gives an operator the copy as its kernel on every back end.
template <auto kAsCopy, class Args>
void add_row_copy_kernels(Schema<Args>& schema) {
  using Kernels = AsRowCopy<kAsCopy, Args>;
  schema.template kernel<Kernels::run, Kernels::workspace>(DeviceType::cpu);
#ifdef LATENTOPS_HAS_CUDA
  cuda::add_kernel<Kernels::run_on_cuda>(schema);
#endif
}

}  // namespace latentops
