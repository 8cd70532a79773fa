#include "cpu/gemm/amx/enable.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <vector>

#include "cpu/gemm.h"
#include "latentops/numbers.h"

namespace latentops::cpu::gemm {
namespace {

// Without it the first tile instruction raises SIGILL. Linux grants it from 5.16 on, to the whole
// process, unless some thread's alternate signal stack is too small for the tiles' 8 KiB.
bool has_permission() {
#if defined(__x86_64__)
  constexpr long kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr long kTileData = 18;               // XFEATURE_XTILEDATA
  const bool is_granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#if defined(LATENTOPS_EMULATE_AVX512)
  return is_granted || errno != EPERM;  // The model needs none, but a test can still refuse it.
#else
  return is_granted;
#endif
#else
  return false;
#endif
}

// One square matrix serves as both operands of both products. Its values are small whole numbers,
// so every kernel's sums are exact.
template <class Operand>
class Trial {
 public:
  // The sizes end in a partial block, so that each shape of the micro-kernel runs.
  static constexpr int kM = 48;
  static constexpr int kSide = 64;

  Trial() {
    for (int i = 0; i < kSide * kSide; ++i)
      values_[i] = from_float<Operand>(static_cast<float>(i * i % 251 % 7 - 3));
    // The first 16 rows are out of order, and the others evenly spaced.
    for (int r = 0; r < std::ssize(list_); ++r)
      list_[r] = bytes() + (r < 16 ? r ^ 5 : r % kSide) * kStride;
  }

  std::vector<float> results_of(const Kernel& kernel, int width) const {
    ThreadSetup setup;
    setup.use(kernel);
    PrefetchList nothing;
    const Rows a{list_.data(), 0, kernel.operand};
    std::vector<float> b(size_t{kSide} * kSide);
    std::vector<float> results(size_t{2} * kSide * width);
    kernel.pack_b({bytes(), kStride}, width, kSide, b.data());
    for (const bool adds : {false, true})
      kernel.gemm_nt({a, b.data(), {results.data(), width}, kM, {0, width}, kSide, adds}, nothing);

    // Packed in lanes, b is also the [k, n] that gemm_tn takes.
    std::vector<std::byte> packed(packed_a_bytes(kSide, kM));
    std::vector<float> sums(size_t{kSide} * width);
    std::array<float, kMaxPanel> twos{};
    twos.fill(2);
    const Rows in_order{list_.data() + kSide, 0, kernel.operand};
    const TnJob job{.a_strided = kernel.pack_a != nullptr
                                     ? kernel.pack_a(in_order, kSide, kM, packed.data())
                                     : Strided{bytes(), kStride},
                    .b = {b.data(), width},
                    .beta = twos.data(),
                    .c = {sums.data(), width, kSide},
                    .m = kM,
                    .n = {0, width},
                    .k = kSide};
    for (int turn = 0; turn < 2; ++turn) kernel.gemm_tn(job, nothing);
    kernel.unpack(job.c, twos.data(), width, kM, results.data() + sums.size(), kSide);
    return results;
  }

 private:
  static constexpr int64_t kStride = kSide * sizeof(Operand);

  const std::byte* bytes() const { return reinterpret_cast<const std::byte*>(values_.data()); }

  std::vector<Operand> values_ = std::vector<Operand>(size_t{kSide} * kSide);
  std::array<const std::byte*, 2 * kSide + kMaxStep> list_{};
};

// Whether both products give exactly the fp32 kernel's results on a small case, at both widths of
// panel. The check can go once the kernel has passed its tests on hardware.
bool agrees_with_vectors(const Level& level) {
  const Trial<Bf16> in_bf16;
  const Trial<float> in_fp32;
  return std::ranges::all_of(std::array{16, 32}, [&](int width) {
    return in_bf16.results_of(choose(level, {.may_round_to_bf16 = true}), width) ==
           in_fp32.results_of(choose(level, {}), width);
  });
}

}  // namespace

bool enable_amx(const Level& level) {
  static const bool is_enabled = has_permission() && agrees_with_vectors(level);
  return is_enabled;
}

}  // namespace latentops::cpu::gemm
