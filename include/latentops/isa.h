// The instruction sets that vector kernels are compiled for.
#pragma once

namespace latentops {

// The numbers are stored in packed convolution weights, and are part of the plug-in ABI.
enum class Isa { portable, avx2, avx512, avx512_bf16, neon, neon_bf16 };

// A bf16 extension changes few kernels, and takes the rest from the set that it extends.
constexpr Isa base_of(Isa isa) {
  return isa == Isa::avx512_bf16 ? Isa::avx512 : isa == Isa::neon_bf16 ? Isa::neon : isa;
}

}  // namespace latentops
