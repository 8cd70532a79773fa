// What several operators' rules for the graph optimiser share. See Schema::declines.
#pragma once

#include "cpu/features.h"
#include "latentops/tensor.h"

namespace latentops::ops {

inline constexpr const char* kHostHasMatrixUnit = "the host has this CPU's matrix unit";

// torch multiplies bf16 on AMX. There our attention is no faster at most of Stable Diffusion's
// widths, and our other products have not been timed.
inline bool host_has_matrix_unit_for(const Tensor& x) {
  return x.dtype == DType::bf16 && cpu::includes(cpu::cpu_features(), cpu::kAmx);
}

}  // namespace latentops::ops
