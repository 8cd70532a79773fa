#include "ops/compress/pool.h"

#include "cpu/dispatch.h"
#include "cpu/simd/functions.h"

LATENTOPS_ISA_BEGIN
namespace {

void raise_largest_gates(const PoolJob& job) {
  for (int64_t at = 0; at < job.width; at += kLanes)
    store(job.largest + at,
          larger(load(job.gates + at) + load(job.bias + at), load(job.largest + at)));
}

void add_pooled_token(const PoolJob& job) {
  for (int64_t at = 0; at < job.width; at += kRealLanes) {
    const Real gate = load_real(job.gates, at, Whole{}) + load_real(job.bias, at, Whole{});
    const Real weight = exp(gate - load_real(job.largest, at, Whole{}));
    store_real(job.weights, at, Whole{}, load_real(job.weights, at, Whole{}) + weight);
    store_real(job.total, at, Whole{},
               fma(weight, load_real(job.values, at, Whole{}), load_real(job.total, at, Whole{})));
  }
}

}  // namespace
LATENTOPS_ISA_END

namespace latentops::cpu {

template <>
const PoolKernels& compiled<PoolKernels, Isa::LATENTOPS_ISA_NAME>() {
  static constexpr PoolKernels kKernels = {LATENTOPS_ISA_NAME::raise_largest_gates,
                                           LATENTOPS_ISA_NAME::add_pooled_token};
  return kKernels;
}

}  // namespace latentops::cpu
