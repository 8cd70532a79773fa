#include "cpu/values.h"
#include "cpu/values/map.h"
#include "cpu/values/norm_gradient.h"

namespace latentops::cpu {

template <>
const ValueKernels& value_kernels_for<Isa::LATENTOPS_ISA_NAME>() {
  namespace isa = LATENTOPS_ISA_NAME;
  static constexpr ValueKernels kKernels = {.map = isa::pick_map,
                                            .norm_gradient = isa::norm_gradient};
  return kKernels;
}

}  // namespace latentops::cpu
