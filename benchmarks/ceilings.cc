// The ceilings. The peak is independent multiply-adds in registers, in each instruction set, and
// the bandwidth is that of reading memory. Neither shares code with the library, so that a fault in
// its own `peak_probe` cannot flatter it.
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <string_view>

#if defined(__x86_64__)
#define MULTIPLY_ADD(instruction, kind, n) \
  instruction " %%" kind "14, %%" kind "15, %%" kind #n "\n\t"
// Without VNNI, a dot product of bytes into 32 bits takes three instructions.
#define WIDENING(unused, kind, n)                    \
  MULTIPLY_ADD("vpmaddubsw", kind, n)                \
  "vpmaddwd %%" kind "15, %%" kind #n ", %%" kind #n \
  "\n\t"                                             \
  "vpaddd %%" kind "15, %%" kind #n ", %%" kind #n "\n\t"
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
#define FOURTEEN(step, i, k) \
  step(i, k, 0) step(i, k, 1) step(i, k, 2) step(i, k, 3) step(i, k, 4) step(i, k, 5) step(i, k, 6) \
  step(i, k, 7) step(i, k, 8) step(i, k, 9) step(i, k, 10) step(i, k, 11) step(i, k, 12) step(i, k, 13)

// Runs `steps` times, on operands of zero, and gives the operations done.
#if defined(__x86_64__)
#define REPEAT(instruction, kind, products) REPEAT_STEP(MULTIPLY_ADD, instruction, kind, products)
#define REPEAT_STEP(step, instruction, kind, products) { \
    int64_t left = steps; \
    asm volatile("vzeroall\n1:\n\t" FOURTEEN(step, instruction, kind) "dec %0\n\tjnz 1b\n\tvzeroupper" \
                 : "+r"(left) : : CLOBBERED, "cc"); \
    return steps * 14 * 2 * (products); }
#else
#define REPEAT(instruction, kind, products) { \
    int64_t left = steps; \
    asm volatile(".arch armv8.6-a\n\tmovi v30.4s, 0\n\tmovi v31.4s, 0\n1:\n\t" \
                 FOURTEEN(MULTIPLY_ADD, instruction, kind) MULTIPLY_ADD(instruction, kind, 14) \
                 MULTIPLY_ADD(instruction, kind, 15) "subs %0, %0, 1\n\tb.ne 1b" \
                 : "+r"(left) : : CLOBBERED, "cc"); \
    return steps * 16 * 2 * (products); }
#endif
// clang-format on

namespace {

#if defined(__x86_64__)
// The library has asked Linux for the tiles already.
int64_t multiply_tiles(int64_t steps) {
  alignas(64) std::array<uint8_t, 64> config{1};  // eight tiles of 16 rows of 64 bytes
  for (int tile = 0; tile < 8; ++tile) config[16 + 2 * tile] = 64, config[48 + tile] = 16;
  int64_t left = steps;
  asm volatile(
      "ldtilecfg (%1)\n1:\n\t"
      "tdpbf16ps %%tmm6, %%tmm4, %%tmm0\n\ttdpbf16ps %%tmm7, %%tmm4, %%tmm1\n\t"
      "tdpbf16ps %%tmm6, %%tmm5, %%tmm2\n\ttdpbf16ps %%tmm7, %%tmm5, %%tmm3\n\t"
      "dec %0\n\tjnz 1b\n\ttilerelease"
      : "+r"(left)
      : "r"(config.data())
      : "cc", "memory");
  return steps * 4 * 2 * 16 * 16 * 32;
}
#endif

// Reads `bytes` as kStreams ranges side by side, prefetching to that cache level unless it is 0.
template <int kStreams>
void read_streams(const char* from, int64_t bytes, int64_t level) {
  using Half = uint64_t __attribute__((vector_size(32), aligned(1), may_alias));
  const int64_t length = bytes / kStreams / 64 * 64;
  Half mixed{};
  for (int64_t at = 0; at < length; at += 64) {
    for (int stream = 0; stream < kStreams; ++stream) {
      const char* const line = from + stream * length + at;
      if (level == 1) __builtin_prefetch(line + 1024, 0, 3);
      if (level == 2) __builtin_prefetch(line + 1024, 0, 2);
      const auto* const halves = reinterpret_cast<const Half*>(line);
      mixed ^= halves[0] ^ halves[1];
    }
  }
  const volatile uint64_t used [[maybe_unused]] = mixed[0] ^ mixed[1] ^ mixed[2] ^ mixed[3];
}

int64_t multiply_add(std::string_view isa, int64_t steps) {
#if defined(__x86_64__)
  if (isa == "avx2") REPEAT("vfmadd231ps", "ymm", 8)
  if (isa == "avx512") REPEAT("vfmadd231ps", "zmm", 16)
  if (isa == "avx512_bf16") REPEAT("vdpbf16ps", "zmm", 32)
  if (isa == "amx") return multiply_tiles(steps / 8);
  if (isa == "avx2 int8") REPEAT_STEP(WIDENING, "", "ymm", 32)
  if (isa == "avx_vnni int8") REPEAT("%{vex%} vpdpbusd", "ymm", 32)
  if (isa == "avx512 int8") REPEAT_STEP(WIDENING, "", "zmm", 64)
  if (isa == "avx512_vnni int8") REPEAT("vpdpbusd", "zmm", 64)
#elif defined(__aarch64__)
  if (isa == "neon") REPEAT("fmla", "4s", 4)
  if (isa == "neon_bf16") REPEAT("bfmmla", "8h", 16)
  if (isa == "neon_dot int8") REPEAT("sdot", "16b", 16)
  if (isa == "neon_i8mm int8") REPEAT("smmla", "16b", 32)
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
    const auto done = static_cast<double>(multiply_add(isa, 3'000'000));
    total += done / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  parallel_for(
      0, threads, 1, [](int64_t, int64_t, void* job) { (*static_cast<decltype(work)*>(job))(); },
      &work);
  return total;
}

// Each thread reads its share of the memory once, in 1 to 4 streams.
extern "C" void run_read(const char* memory, int64_t bytes, int64_t streams, int64_t level,
                         int64_t threads, TorchParallelFor parallel_for) {
  constexpr std::array kReads = {read_streams<1>, read_streams<2>, read_streams<3>,
                                 read_streams<4>};
  auto work = [&](int64_t thread) {
    kReads.at(streams - 1)(memory + thread * (bytes / threads), bytes / threads, level);
  };
  parallel_for(
      0, threads, 1,
      [](int64_t thread, int64_t, void* job) { (*static_cast<decltype(work)*>(job))(thread); },
      &work);
}
