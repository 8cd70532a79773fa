#include "cpu/isa.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <array>
#include <functional>

#include "core/setting.h"
#include "latentops/check.h"
#include "latentops/runtime.h"

namespace latentops::cpu {
namespace {

constexpr std::array<std::string_view, 6> kNames = {"portable",    "avx2", "avx512",
                                                    "avx512_bf16", "neon", "neon_bf16"};

#if defined(__x86_64__)
// The builtin also asks whether the operating system saves the registers. Not every compiler's
// knows F16C, which needs no registers of its own.
bool can_run(Isa isa) {
#if defined(LATENTOPS_EMULATE_AVX512)
  if (isa == Isa::avx512 || isa == Isa::avx512_bf16) isa = Isa::avx2;
#endif
  __builtin_cpu_init();
  std::array<unsigned, 4> leaf{};
  __get_cpuid(1, leaf.data(), &leaf[1], &leaf[2], &leaf[3]);
  switch (isa) {
    case Isa::portable: return true;
    case Isa::avx2:
      return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
             (leaf[2] & bit_F16C) != 0;
    case Isa::avx512:
      return can_run(Isa::avx2) && __builtin_cpu_supports("avx512f") &&
             __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
             __builtin_cpu_supports("avx512vl");
    case Isa::avx512_bf16: return can_run(Isa::avx512) && __builtin_cpu_supports("avx512bf16");
    default: return false;
  }
}
#elif defined(__aarch64__)
bool can_run(Isa isa) {
  constexpr unsigned kHasBf16 = 1U << 14;  // HWCAP2_BF16, which older Linux headers lack
  if (isa == Isa::neon_bf16) return (getauxval(AT_HWCAP2) & kHasBf16) != 0;
  return isa == Isa::portable || isa == Isa::neon;
}
#else
bool can_run(Isa isa) { return isa == Isa::portable; }
#endif

bool is_available(Isa isa) {
  constexpr std::array kBuilt = {LATENTOPS_BUILT_ISAS};
  return std::ranges::find(kBuilt, isa) != kBuilt.end() && can_run(isa);
}

// A cap from another architecture leaves only the portable code.
int best_up_to(std::string_view argument, std::string_view cap) {
  const auto* named = std::ranges::find(kNames, cap);
  if (named == kNames.end()) {
    refuse(ErrorKind::value, argument, one_of(kNames, std::identity{}), in_quotes(cap));
  }
  const auto highest = static_cast<int>(named - kNames.begin());
  const auto lowest = static_cast<int>(Isa{highest} >= Isa::neon ? Isa::neon : Isa::avx2);
  for (int isa = highest; isa >= lowest; --isa) {
    if (is_available(Isa{isa})) return isa;
  }
  return static_cast<int>(Isa::portable);
}

constinit Setting chosen_isa("LATENTOPS_ISA", [](std::string_view name, std::string_view cap) {
  return best_up_to(name, cap.empty() ? available_isas().back() : cap);
});

}  // namespace

Isa active_isa() { return Isa{chosen_isa.get()}; }

bool has_matrix_unit() {
#if defined(__x86_64__) && !defined(LATENTOPS_EMULATE_AVX512)
  // Asked once: in a virtual machine, cpuid takes microseconds.
  static const bool has_amx = [] {
    std::array<unsigned, 4> leaf{};
    __get_cpuid_count(7, 0, leaf.data(), &leaf[1], &leaf[2], &leaf[3]);
    return (leaf[3] >> 22 & 1) != 0;
  }();
  return has_amx;
#else
  return false;
#endif
}

}  // namespace latentops::cpu

namespace latentops {

std::string_view isa() { return cpu::kNames[cpu::chosen_isa.get()]; }

void set_max_isa(std::string_view name) {
  cpu::chosen_isa.set(cpu::best_up_to("[set_max_isa] name", name));
}

std::vector<std::string_view> available_isas() {
  std::vector<std::string_view> names;
  for (int isa = 0; isa < std::ssize(cpu::kNames); ++isa) {
    if (cpu::is_available(cpu::Isa{isa})) names.push_back(cpu::kNames[isa]);
  }
  return names;
}

}  // namespace latentops
