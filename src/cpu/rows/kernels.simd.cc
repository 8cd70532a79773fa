#include "cpu/rows.h"
#include "cpu/rows/rotate.h"
#include "cpu/rows/store.h"

namespace latentops::cpu {

template <>
const RowKernels& compiled<RowKernels, Isa::LATENTOPS_ISA_NAME>() {
  namespace isa = LATENTOPS_ISA_NAME;
  static constexpr RowKernels kKernels = {
      .rotate = isa::pick_rotate<>, .store = isa::pick_store, .fence = isa::fence_streams};
  return kKernels;
}

}  // namespace latentops::cpu
