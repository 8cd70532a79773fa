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
// knows F16C, AVX-VNNI or AMX, so those are read from cpuid.
Features detect_features() {
  __builtin_cpu_init();
  std::array<unsigned, 4> basic{};
  std::array<unsigned, 4> extended{};
  std::array<unsigned, 4> newer{};
  __get_cpuid(1, basic.data(), &basic[1], &basic[2], &basic[3]);
  __get_cpuid_count(7, 0, extended.data(), &extended[1], &extended[2], &extended[3]);
  __get_cpuid_count(7, 1, newer.data(), &newer[1], &newer[2], &newer[3]);
  Features found = 0;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (basic[2] & bit_F16C) != 0)
    found |= kAvx2;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    found |= kAvx512;
  if (__builtin_cpu_supports("avx512bf16")) found |= kAvx512Bf16;
  if (__builtin_cpu_supports("avx512vnni")) found |= kAvx512Vnni;
  if ((newer[0] & 1U << 4) != 0) found |= kAvxVnni;
  constexpr unsigned kBf16TilesAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  if (includes(extended[3], kBf16TilesAndInt8)) found |= kAmx;
  constexpr unsigned kZen5Family = 0x1a;
  const unsigned family = (basic[0] >> 8 & 0xf) + (basic[0] >> 20 & 0xff);
  if (__builtin_cpu_is("amd") && family >= kZen5Family) found |= kManyL1Misses;
#if defined(LATENTOPS_EMULATE_AVX512)
  if (includes(found, kAvx2)) found |= kAvxVnni | kAvx512 | kAvx512Vnni | kAvx512Bf16 | kAmx;
#endif
  return found;
}
#elif defined(__aarch64__)
Features detect_features() {
  // Older Linux headers lack the names of these bits.
  const auto has = [](int word, int bit) { return (getauxval(word) >> bit & 1) != 0; };
  Features found = kNeon;
  if (has(AT_HWCAP, 20)) found |= kNeonDot;    // HWCAP_ASIMDDP
  if (has(AT_HWCAP2, 13)) found |= kNeonI8mm;  // HWCAP2_I8MM
  if (has(AT_HWCAP2, 14)) found |= kNeonBf16;  // HWCAP2_BF16
  return found;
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
