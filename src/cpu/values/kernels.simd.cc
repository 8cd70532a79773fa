#include "cpu/values.h"
#include "cpu/values/map.h"

namespace latentops::cpu {

template <>
MapValues map_kernel_for<Isa::LATENTOPS_ISA_NAME>(Formula formula, DType type) {
  return LATENTOPS_ISA_NAME::pick_map(formula, type);
}

}  // namespace latentops::cpu
