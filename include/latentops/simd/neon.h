// The primitives in NEON, with or without its BF16 extension.
#pragma once

#include <arm_neon.h>

#include "latentops/simd/rounding.h"
#include "latentops/simd/target.h"

LATENTOPS_ISA_BEGIN

LATENTOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
LATENTOPS_INLINE Vec at_most(Vec value, Vec limit) { return vminq_f32(value, limit); }
LATENTOPS_INLINE Vec at_least(Vec value, Vec limit) { return vmaxq_f32(value, limit); }
LATENTOPS_INLINE Four fold(Vec v) { return v; }

LATENTOPS_INLINE Vec load(const Fp16* from) { return vcvt_f32_f16(load_as<float16x4_t>(from)); }
LATENTOPS_INLINE Vec load(const Bf16* from) {
  return Vec(vshll_n_u16(load_as<uint16x4_t>(from), 16));
}

LATENTOPS_INLINE Shorts sign_extend(const int8_t* from) { return Shorts(vmovl_s8(vld1_s8(from))); }

LATENTOPS_INLINE Vec load(const int8_t* from) {
  const int16x8_t widened = vmovl_s8(vcreate_s8(load_as<uint32_t>(from)));
  return Vec(vcvtq_f32_s32(vmovl_s16(vget_low_s16(widened))));
}

LATENTOPS_INLINE Two load_two(const int8_t* from, int64_t at, Whole /*end*/) {
  const auto shorts = int16x8_t(sign_extend(from + at));
  return {vcvtq_f32_s32(vmovl_s16(vget_low_s16(shorts))), vcvtq_f32_s32(vmovl_high_s16(shorts))};
}

// Lets the assembler take an extension's instruction. Clang's forgets this after the statement.
// GNU's does not, so it must lose nothing that the compiler may use, and its older versions add an
// extension only to Armv8.2 or later.
#if defined(__clang__)
#define LATENTOPS_ALLOW(extension) ".arch armv8.6-a\n\t"
#elif defined(__ARM_FEATURE_DOTPROD)
#define LATENTOPS_ALLOW(extension) ".arch_extension " extension "\n\t"
#else
#define LATENTOPS_ALLOW(extension) ".arch armv8.6-a+crypto+fp16+sve\n\t"
#endif

#if defined(LATENTOPS_BF16_PRODUCTS)
// Adds a b^T to a 2 x 2 matrix of fp32, where a and b are 2 x 4 matrices of bf16. All three lie row
// after row. Not every compiler offers the intrinsic without a flag for the whole file.
LATENTOPS_INLINE Vec bfmmla(Packed a, Packed b, Vec sum) {
  asm(LATENTOPS_ALLOW("bf16") "bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}
#endif

LATENTOPS_INLINE Packed to_fp16(Vec a, Vec b) {
  return Packed(vcvt_high_f16_f32(vcvt_f16_f32(a), b));
}

LATENTOPS_INLINE Packed to_bf16(Vec a, Vec b) {
  return Packed(vuzp1q_u16(uint16x8_t(round_to_bf16(a)), uint16x8_t(round_to_bf16(b))));
}

LATENTOPS_INLINE Packed saturate_to_bytes(Ints a, Ints b, Ints c, Ints d) {
  return Packed(vqmovn_high_s16(vqmovn_s16(vqmovn_high_s32(vqmovn_s32(a), b)),
                                vqmovn_high_s32(vqmovn_s32(c), d)));
}

// The conversion itself saturates, and takes NaN as 0.
LATENTOPS_INLINE Packed to_int8(Vec a, Vec b, Vec c, Vec d) {
  return saturate_to_bytes(vcvtnq_s32_f32(a), vcvtnq_s32_f32(b), vcvtnq_s32_f32(c),
                           vcvtnq_s32_f32(d));
}

LATENTOPS_ISA_END
