// Test arrays between guard pages, float64 definitions, and a fixture for each back end.
// Nothing here uses the library's arithmetic.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "latentops/ops.h"

namespace latentops::test {

inline constexpr std::byte kSentinel{0x5a};
inline constexpr std::array kFloats = {DType::fp16, DType::bf16, DType::fp32};
inline constexpr std::array kBytes = {DType::int8, DType::fp8_e4m3fn, DType::fp8_e5m2};
inline constexpr std::array kStyles = {RopeStyle::pairs_to_halves, RopeStyle::halves,
                                       RopeStyle::pairs};

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % static_cast<uint64_t>(high - low + 1));
  }
  bool one_in(int64_t n) { return between(1, n) == 1; }
  double real(double low, double high) {
    return low + (high - low) * static_cast<double>(engine_() >> 11) * 0x1p-53;
  }
  template <class T>
  T pick(std::initializer_list<T> items) {
    return items.begin()[between(0, std::ssize(items) - 1)];
  }

 private:
  std::mt19937_64 engine_;
};

// The value of a stored code, and the code nearest to a value, from the formats' definitions.
double decode(DType type, uint32_t code);
uint32_t encode(DType type, double value);
// The distance between neighbouring values of `type` at `value`.
double step_at(DType type, double value);

enum class Spacing {
  dense,
  gaps,        // on the outer axes, some of them reversed
  page_gaps,   // on the first axis alone
  everywhere,  // on the last axis too
};

// A tensor that owns its memory. It starts as sentinel bytes and ends just before a guard page, or
// starts just after one.
class Array : public Tensor {
 public:
  Array() = default;
  Array(DType type, const Dims& sizes);
  Array(DType type, const Dims& sizes, Spacing spacing, Random& random);

  // Positions are row-major.
  std::byte* address(int64_t position) const;
  uint32_t code(int64_t position) const;
  double get(int64_t position) const { return decode(dtype, code(position)); }
  void set(int64_t position, double value) const;
  const Array& fill(const std::function<double(int64_t position)>& value) const;
  const Array& fill(double value) const;

  std::vector<double> row(int64_t index) const;
  // All of the memory, gaps included.
  std::vector<std::byte> bytes() const { return {memory_.begin(), memory_.end()}; }
  void reset(std::byte value = kSentinel) const;
  // Fails unless every byte outside the listed positions is still the sentinel.
  testing::AssertionResult only_wrote(const std::vector<int64_t>& positions) const;

 private:
  void allocate(bool guard_after);

  std::shared_ptr<void> mapping_;
  std::span<std::byte> memory_;
};

Array random_array(DType type, const Dims& shape, Random& random, double low = -2, double high = 2);
Array indices(const std::vector<int64_t>& values);

// A result, and the size against which its error is judged.
struct Exact {
  double value;
  double size;
};
using ExactRow = std::vector<Exact>;

ExactRow exact(const std::vector<double>& x);
ExactRow exact_norm(const std::vector<double>& x, const std::vector<double>& gamma, double epsilon);
// Rotates the first cos.size() values, in runs of `part`.
ExactRow exact_rope(ExactRow x, const std::vector<double>& cos, const std::vector<double>& sin,
                    RopeStyle style, int64_t part);

// Half a step for the one rounding, plus 1e-5 of the size for fp32 arithmetic.
testing::AssertionResult is_close(DType type, double got, Exact expected);
testing::AssertionResult is_close(const Array& array, int64_t position, Exact expected);
// The row is checked value by value, and its positions are added to `written`.
testing::AssertionResult row_is_close(const Array& array, int64_t row, const ExactRow& expected,
                                      std::vector<int64_t>& written);

// Calls body(random) for `count` seeds, or for fewer if LATENTOPS_TEST_PERCENT is below 100.
void for_each_seed(int count, const std::function<void(Random&)>& body);

// The parameter is an instruction set's name, "reference" or "cuda".
class OnBackend : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  void TearDown() override;
  static Context context(int threads = 1) {
    return {.threads = threads, .reference = GetParam() == "reference"};
  }

 private:
  std::string isa_before_{isa()};
};

// Every level of this architecture, whether or not the CPU has it.
std::vector<std::string> isas();
std::vector<std::string> backends(bool with_cuda);

#define LATENTOPS_ON_BACKENDS(Suite, with_cuda)                                   \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(test::backends(with_cuda)), \
                           [](const auto& each) { return each.param; })
#define LATENTOPS_ON_EACH_ISA(Suite) LATENTOPS_ON_BACKENDS(Suite, false)
#define LATENTOPS_ON_EACH_BACKEND(Suite) LATENTOPS_ON_BACKENDS(Suite, true)

// Whether the running test's parameter is "cuda".
bool is_on_cuda();
// Real or emulated.
bool has_gpu();
void run_on_gpu(const Operator& op, const void* args);

// On CUDA it copies the tensors there and back.
void run_on_backend(const Operator& op, const void* args, Context context);

template <class Args>
void run(void (*function)(const Args&, const Context&), const std::type_identity_t<Args>& args,
         const Context& context) {
  is_on_cuda() ? run_on_backend(find_operator(Args::kName), &args, context)
               : function(args, context);
}

// The backward pass, in just the workspace that it asks for.
template <class Args>
void run_backward(const Args& args, const Args& grad, const Context& context) {
  const Call call = find_operator(Args::kName).backward_call(&args, &grad);
  run_on_backend(call.op(), call.args(), context);
}

// Gives the call just the workspace that it asks for: NaN bytes that end at a guard page.
template <class Args>
void run_in_exact_workspace(const Args& args, const Context& context) {
  run_on_backend(find_operator(Args::kName), &args, context);
}

// On CUDA no token of several with one slot is sure to win. There, all but the last become padding.
std::vector<int64_t> with_sure_winners(std::vector<int64_t> slots,
                                       const std::function<int64_t(int64_t token)>& place_of = {});

// Starts a thread for each worker, and records how many the last call asked for.
struct CountingPool {
  Context context(int threads);

  int workers = 1;
};

// The message of the Error that `call` throws, which must be of this kind.
std::string refusal(ErrorKind kind, const std::function<void()>& call);

}  // namespace latentops::test
