// The choice of an instruction set at run time.
#pragma once

#include <string_view>

#include "cpu/features.h"
#include "latentops/isa.h"

namespace latentops::cpu {

using latentops::base_of;
using latentops::Isa;

// A value of LATENTOPS_ISA. Kernels may use its features and no others, so one level gives the same
// bits on every CPU.
struct Level {
  std::string_view name;
  Features features;
  Isa isa;
};

// Another thread may change it. A kernel whose parts must agree therefore asks only once.
const Level& active_level();
inline Isa active_isa() { return active_level().isa; }

}  // namespace latentops::cpu
