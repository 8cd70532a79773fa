// How a family of vector kernels is reached. Its table of function pointers is compiled once for
// each instruction set, and the set is chosen at run time.
#pragma once

#include "cpu/isa.h"

namespace latentops::cpu {

// A family's *.simd.cc file specialises this for the set that it is being compiled for.
template <class Kernels, Isa kIsa>
const Kernels& compiled();

template <class Kernels, Isa kFirst, Isa... kRest>
const Kernels& compiled_among(Isa isa) {
  if constexpr (sizeof...(kRest) > 0) {
    if (isa != kFirst) return compiled_among<Kernels, kRest...>(isa);
  }
  return compiled<Kernels, kFirst>();
}

template <class Kernels>
const Kernels& kernels_for(Isa isa = active_isa()) {
  return compiled_among<Kernels, LATENTOPS_BUILT_ISAS>(isa);
}

}  // namespace latentops::cpu
