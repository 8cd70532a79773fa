// Instruction sets, and the choice among them at run time.
#pragma once

#include <string_view>

#include "cpu/features.h"

namespace latentops::cpu {

// What the vector kernels are compiled for. The numbers are stored in packed convolution weights.
enum class Isa { portable, avx2, avx512, avx512_bf16, neon, neon_bf16 };

// A bf16 extension changes few kernels, and takes the rest from the set that it extends.
constexpr Isa base_of(Isa isa) {
  return isa == Isa::avx512_bf16 ? Isa::avx512 : isa == Isa::neon_bf16 ? Isa::neon : isa;
}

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
