#include "cpu/features.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <array>

#include "cpu/prefetch.h"

namespace latentops::cpu {
namespace {

#if defined(__x86_64__)
// The builtin also asks whether the operating system saves the registers. Not every compiler's
// knows F16C or AMX, so those are read from cpuid.
Features detect_features() {
  __builtin_cpu_init();
  std::array<unsigned, 4> basic{};
  std::array<unsigned, 4> extended{};
  __get_cpuid(1, basic.data(), &basic[1], &basic[2], &basic[3]);
  __get_cpuid_count(7, 0, extended.data(), &extended[1], &extended[2], &extended[3]);
  Features found = 0;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (basic[2] & bit_F16C) != 0)
    found |= kAvx2;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    found |= kAvx512;
  if (__builtin_cpu_supports("avx512bf16")) found |= kAvx512Bf16;
  constexpr unsigned kAmxBf16AndTiles = 1U << 22 | 1U << 24;
  if ((extended[3] & kAmxBf16AndTiles) == kAmxBf16AndTiles) found |= kAmxBf16;
  constexpr unsigned kZen5Family = 0x1a;
  const unsigned family = (basic[0] >> 8 & 0xf) + (basic[0] >> 20 & 0xff);
  if (__builtin_cpu_is("amd") && family >= kZen5Family) found |= kManyL1Misses;
#if defined(LATENTOPS_EMULATE_AVX512)
  if (includes(found, kAvx2)) found |= kAvx512 | kAvx512Bf16 | kAmxBf16;
#endif
  return found;
}
#elif defined(__aarch64__)
Features detect_features() {
  constexpr unsigned kHasBf16 = 1U << 14;  // HWCAP2_BF16, which older Linux headers lack
  return kNeon | ((getauxval(AT_HWCAP2) & kHasBf16) != 0 ? kNeonBf16 : 0);
}
#else
Features detect_features() { return 0; }
#endif

}  // namespace

const bool prefetches_to_l1 = includes(cpu_features(), kManyL1Misses);

Features cpu_features() {
  static const Features found =
      detect_features();  // In a virtual machine cpuid takes microseconds.
  return found;
}

}  // namespace latentops::cpu
