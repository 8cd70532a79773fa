#include "cpu/elementwise.h"
#include "cpu/elementwise/map.h"

namespace latentops::cpu {

template <>
const ElementwiseKernels& compiled<ElementwiseKernels, Isa::LATENTOPS_ISA_NAME>() {
  static constexpr ElementwiseKernels kKernels = {LATENTOPS_ISA_NAME::pick_map};
  return kKernels;
}

}  // namespace latentops::cpu
