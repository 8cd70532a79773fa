// Instruction sets, and the choice among them at run time.
#pragma once

#include <type_traits>

namespace latentops::cpu {

// Within an architecture, a later set includes the earlier ones.
enum class Isa { portable, avx2, avx512, avx512_bf16, neon, neon_bf16 };

Isa active_isa();

template <Isa kIsa>
using IsaTag = std::integral_constant<Isa, kIsa>;

// Calls visitor(IsaTag<active_isa()>{}). CMake compiles the vector sources for these same sets.
template <class Visitor>
decltype(auto) visit_isa(Visitor visitor) {
  switch (active_isa()) {
#if defined(__x86_64__)
    case Isa::avx2: return visitor(IsaTag<Isa::avx2>{});
    case Isa::avx512: return visitor(IsaTag<Isa::avx512>{});
    case Isa::avx512_bf16: return visitor(IsaTag<Isa::avx512_bf16>{});
#elif defined(__aarch64__)
    case Isa::neon: return visitor(IsaTag<Isa::neon>{});
    case Isa::neon_bf16: return visitor(IsaTag<Isa::neon_bf16>{});
#endif
    default: return visitor(IsaTag<Isa::portable>{});
  }
}

}  // namespace latentops::cpu
