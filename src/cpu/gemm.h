// The matrix layer: small matrix products with fp32 sums, on whatever this CPU multiplies best
// with. A kernel declares what it needs and how its operands are packed. It owns no memory, threads
// or state. Callers choose() one, and then know it only through its declaration.
//
// There are two products, named as in BLAS. In both, A is the large operand that streams from
// memory as plain rows, and B is the small one that is used again and again:
//
//   gemm_nt   C[m][n] = sum over k of A[m][k] * B[n][k]    attention's scores: A is keys, B queries
//   gemm_tn   C[m][n] = sum over k of A[k][m] * B[k][n]    its results: A is values, B weights
//
// One call takes a panel of n, which is at most kMaxPanel. No column's result depends on another's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "cpu/dispatch.h"
#include "cpu/prefetch_list.h"
#include "latentops/tensor.h"

namespace latentops::cpu::gemm {

// A word is 4 bytes of an operand: one fp32, or two bf16 that are neighbours along k.
inline constexpr int64_t kWordBytes = 4;

// Bounds on every kernel's blocking. Workspaces are sized by these, and so suit any kernel.
inline constexpr int kMaxLanes = 16;
inline constexpr int kMaxPanel = 32;
inline constexpr int kMaxStep = 32;          // of `mr` and `kr`
inline constexpr int64_t kMaxKcWords = 512;  // of `kc` values of the operand
inline constexpr int kMaxTnDepth = 192;      // of k in gemm_tn

// Rows of `width` words, a whole number of vectors, with a lane for each n.
struct Panel {
  float* data = nullptr;
  int width = 0;

  float* row(int64_t number) const { return data + number * width; }
};

// The n of a panel that a product is for. Unless the kernel `takes_lane_ranges`, they start at 0,
// and it may compute the whole panel.
struct Lanes {
  int first = 0;
  int count = 0;
};

// Rows of A that may lie anywhere. gemm_nt reads on to a multiple of `mr`, and gemm_tn to a whole
// word, so the list must too. The row that completes a word must be zeros, since 0 * NaN is NaN.
struct Rows {
  const std::byte* const* list = nullptr;
  int64_t offset = 0;  // in bytes, from a listed address to the first value
  DType type = DType::fp32;

  const std::byte* row(int64_t number) const { return list[number] + offset; }
};

// Evenly spaced rows of words.
struct Strided {
  const std::byte* data = nullptr;
  int64_t stride = 0;  // in bytes
};

// gemm_tn's C, in the kernel's own order. It takes width * pitch values, and starts as zeros.
struct Sums {
  float* data = nullptr;
  int width = 0;      // of its panel
  int64_t pitch = 0;  // at least its m, rounded up to kMaxLanes
};

// c = A B^T, or with `adds`, c += A B^T.
struct NtJob {
  Rows a{};                  // [m, k]
  const float* b = nullptr;  // [n, k], from pack_b
  Panel c{};                 // [m, n], with room for m rounded up to `mr`
  int m = 0;
  Lanes n{};
  int64_t k = 0;  // Both operands have zeros from here to a multiple of `kr`.
  bool adds = false;
};

// c = c * beta[n] + A^T B, for rows [first_m, first_m + m) of c.
struct TnJob {
  Rows a{};             // [k, m], for a kernel whose `tn_input` is rows
  Strided a_strided{};  // the same for the others
  Panel b{};            // [k, n] in words, with zeros from k to a multiple of 4
  const float* beta = nullptr;
  Sums c{};
  int64_t first_m = 0;  // a multiple of kMaxStep
  int64_t m = 0;
  Lanes n{};
  int k = 0;
};

// The form in which gemm_tn takes A.
enum class TnInput {
  rows,     // where they lie
  strided,  // evenly spaced rows
  packed,   // the result of pack_a
};

// What the choice of a kernel depends on.
struct Problem {
  int64_t n = INT64_MAX;  // over all panels
  DType a = DType::fp32;  // as it is stored
  bool may_round_to_bf16 = false;
};

struct Kernel {
  std::string_view name;
  Features needs = 0;

  DType operand = DType::fp32;  // what is multiplied: fp32 or bf16
  bool is_matrix_unit = false;  // and so several times as fast as any vector kernel
  bool widens = false;          // A may also be fp16 or bf16, and is widened in registers

  int mr = 0;         // gemm_nt computes m in steps of this
  int nr = 0;         // a panel's width is a multiple of this
  int kr = 0;         // rows of A are read in steps of this many values
  int kc = 256;       // a depth of k for which a packed panel of B is worth keeping at hand
  int max_n = 0;      // the widest panel
  int wins_from = 1;  // the least n for which it beats the kernels that are listed after it
  int wins_from_16_bit = wins_from;  // the same if A is stored in fp16 or bf16
  // It computes only the job's `Lanes`, so its cost follows n itself and not the panel's width, and
  // one panel can hold the queries of several key heads.
  bool takes_lane_ranges = false;
  // If only one panel reads an A that has to be decoded, that is best done in pieces that stay in
  // L1, once for each product. Otherwise it is best done once, for all of A.
  bool decodes_in_pieces = false;
  TnInput tn_input = TnInput::rows;

  // Packs `width` rows of `operand`, which have room for k rounded up to kMaxStep. The result takes
  // as much, in the order of k: a product may start at any multiple of kMaxStep.
  void (*pack_b)(Strided rows, int width, int64_t k, float* to) = nullptr;
  // If it is set, it makes pack_b's result, in place, of [words of k][width]. If it is not, and the
  // kernel serves any n, those two are the same.
  void (*reorder_b)(const float* from, int width, int64_t k, float* to) = nullptr;
  // Packs [k, m] of `operand`, whose list goes on with kMaxStep rows of zeros, into
  // packed_a_bytes(k, m). It prefetches as the products do.
  Strided (*pack_a)(const Rows& rows, int k, int64_t m, std::byte* to,
                    PrefetchList& ahead) = nullptr;

  // They ask for the memory that is listed in `ahead` as they compute.
  void (*gemm_nt)(const NtJob& job, PrefetchList& ahead) = nullptr;
  void (*gemm_tn)(const TnJob& job, PrefetchList& ahead) = nullptr;

  // total = total * keep[n] + other * take[n].
  void (*combine)(Sums total, const float* keep, Sums other, const float* take, int n,
                  int64_t m) = nullptr;
  // Row n of `to` becomes column n of the sums, divided by divisor[n]; or zeros, where that is 0.
  // Both sizes may be rounded up to whole vectors.
  void (*unpack)(Sums sums, const float* divisor, int n, int64_t m, float* to,
                 int64_t pitch) = nullptr;

  // A thread's set-up before its products, and the clean-up after them; see ThreadSetup.
  void (*enter)() = nullptr;
  void (*leave)() = nullptr;

  // Multiplies and adds in registers alone, to find the peak. Returns the operations done.
  int64_t (*peak_probe)(int64_t steps) = nullptr;

  // Whether it can read such rows as A where they lie.
  bool reads(DType type, int64_t width) const {
    return (type == operand || (widens && size_of(type) == 2)) && width % kr == 0;
  }

  int least_n(DType a) const { return size_of(a) == 2 ? wins_from_16_bit : wins_from; }
};

// From one packed row of words to the next, for any pack_a. An odd number of cache lines spreads a
// column over all of a cache's sets.
constexpr int64_t packed_a_stride(int64_t m, int64_t rows_in_one) {
  return ((m + kMaxStep - 1) / kMaxStep * kMaxStep * 2 * rows_in_one / kLineBytes | 1) * kLineBytes;
}
constexpr int64_t packed_a_bytes(int64_t k, int64_t m) {
  return (k + kMaxStep - 1) / kMaxStep * (kMaxStep / 2) * packed_a_stride(m, 2);
}

// Those that one instruction set adds, the best first.
struct Kernels {
  std::span<const Kernel> all;
};

// The fastest kernel that the level allows.
const Kernel& choose(const Level& level, Problem problem);

// Keeps a thread set up for one kernel at a time.
class ThreadSetup {
 public:
  ThreadSetup() = default;
  ThreadSetup(const ThreadSetup&) = delete;
  ThreadSetup& operator=(const ThreadSetup&) = delete;
  ~ThreadSetup() { leave(); }

  void use(const Kernel& kernel) {
    if (kernel_ == &kernel) return;
    leave();
    kernel_ = &kernel;
    renew();
  }

  // After foreign code has run on this thread: torch, for one, configures AMX for itself.
  void renew() const {
    if (kernel_ != nullptr && kernel_->enter != nullptr) kernel_->enter();
  }

 private:
  void leave() const {
    if (kernel_ != nullptr && kernel_->leave != nullptr) kernel_->leave();
  }

  const Kernel* kernel_ = nullptr;
};

}  // namespace latentops::cpu::gemm
