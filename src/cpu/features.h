// What a CPU can do, as independent bits.
#pragma once

#include <cstdint>

namespace latentops::cpu {

using Features = uint32_t;

inline constexpr Features kAvx2 = 1U << 0;    // with FMA and F16C
inline constexpr Features kAvx512 = 1U << 1;  // F, BW, DQ and VL
inline constexpr Features kAvx512Bf16 = 1U << 2;
inline constexpr Features kAmx = 1U << 3;           // for bf16 and int8
inline constexpr Features kManyL1Misses = 1U << 4;  // in flight at once; see prefetch.h
inline constexpr Features kAvxVnni = 1U << 5;
inline constexpr Features kAvx512Vnni = 1U << 6;
inline constexpr Features kNeon = 1U << 16;
inline constexpr Features kNeonBf16 = 1U << 17;  // BFMMLA
inline constexpr Features kNeonDot = 1U << 18;   // SDOT
inline constexpr Features kNeonI8mm = 1U << 19;  // SMMLA

constexpr bool includes(Features given, Features needed) { return (given & needed) == needed; }

// What this CPU reports. AMX also needs the operating system's permission; see gemm/amx/enable.h.
Features cpu_features();

}  // namespace latentops::cpu
