// The arithmetic peak: independent multiply-adds in registers, in each instruction set.
#include <atomic>
#include <chrono>
#include <cstdint>
#include <string_view>

#if defined(__x86_64__)
#define MULTIPLY_ADD(instruction, kind, n) \
  instruction " %%" kind "14, %%" kind "15, %%" kind #n "\n\t"
#define CLOBBERED                                                                          \
  "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", \
      "xmm11", "xmm12", "xmm13", "xmm14", "xmm15"
#else
#define MULTIPLY_ADD(instruction, kind, n) instruction " v" #n ".4s, v30." kind ", v31." kind "\n\t"
#define CLOBBERED                                                                                \
  "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12", "v13", "v14", \
      "v15", "v30", "v31"
#endif

// clang-format off
#define FOURTEEN(i, k) \
  MULTIPLY_ADD(i, k, 0) MULTIPLY_ADD(i, k, 1) MULTIPLY_ADD(i, k, 2) MULTIPLY_ADD(i, k, 3) \
  MULTIPLY_ADD(i, k, 4) MULTIPLY_ADD(i, k, 5) MULTIPLY_ADD(i, k, 6) MULTIPLY_ADD(i, k, 7) \
  MULTIPLY_ADD(i, k, 8) MULTIPLY_ADD(i, k, 9) MULTIPLY_ADD(i, k, 10) MULTIPLY_ADD(i, k, 11) \
  MULTIPLY_ADD(i, k, 12) MULTIPLY_ADD(i, k, 13)

// Runs `steps` times, on operands of zero, and gives the operations done.
#if defined(__x86_64__)
#define REPEAT(instruction, kind, products) { \
    int64_t left = steps; \
    asm volatile("vzeroall\n1:\n\t" FOURTEEN(instruction, kind) "dec %0\n\tjnz 1b\n\tvzeroupper" \
                 : "+r"(left) : : CLOBBERED, "cc"); \
    return steps * 14 * 2 * (products); }
#else
#define REPEAT(instruction, kind, products) { \
    int64_t left = steps; \
    asm volatile(".arch_extension bf16\n\tmovi v30.4s, 0\n\tmovi v31.4s, 0\n1:\n\t" \
                 FOURTEEN(instruction, kind) MULTIPLY_ADD(instruction, kind, 14) \
                 MULTIPLY_ADD(instruction, kind, 15) "subs %0, %0, 1\n\tb.ne 1b" \
                 : "+r"(left) : : CLOBBERED, "cc"); \
    return steps * 16 * 2 * (products); }
#endif
// clang-format on

namespace {

int64_t multiply_add(std::string_view isa, int64_t steps) {
#if defined(__x86_64__)
  if (isa == "avx2") REPEAT("vfmadd231ps", "ymm", 8)
  if (isa == "avx512") REPEAT("vfmadd231ps", "zmm", 16)
  if (isa == "avx512_bf16") REPEAT("vdpbf16ps", "zmm", 32)
#elif defined(__aarch64__)
  if (isa == "neon") REPEAT("fmla", "4s", 4)
  if (isa == "neon_bf16") REPEAT("bfdot", "8h", 8)
#endif
  return 0;
}

}  // namespace

using TorchParallelFor = int32_t (*)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*),
                                     void*);

// Returns operations a second. Each thread times itself, so that a slow one does not hide the rest.
extern "C" double run_peak(const char* isa, int64_t threads, TorchParallelFor parallel_for) {
  std::atomic<double> total = 0;
  auto work = [&] {
    const auto start = std::chrono::steady_clock::now();
    const auto done = static_cast<double>(multiply_add(isa, 10'000'000));
    total += done / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  parallel_for(
      0, threads, 1, [](int64_t, int64_t, void* job) { (*static_cast<decltype(work)*>(job))(); },
      &work);
  return total;
}
