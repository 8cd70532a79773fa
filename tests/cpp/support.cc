#include "support.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <set>
#include <thread>
#include <utility>

namespace latentops::test {
namespace {

struct Format {
  int exponent_bits;
  int mantissa_bits;
  double largest;

  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
};

Format format_of(DType type) {
  switch (type) {
    case DType::fp16: return {5, 10, 65504};
    case DType::bf16: return {8, 7, 0x1.fep127};
    case DType::fp8_e4m3fn: return {4, 3, 448};
    case DType::fp8_e5m2: return {5, 2, 57344};
    default: return {8, 23, std::numeric_limits<float>::max()};
  }
}

int exponent_of(const Format& format, double value) {
  return value == 0 ? format.least_exponent()
                    : std::max(std::ilogb(value), format.least_exponent());
}

bool on_cuda = false;

double saturated(DType type, double value) {
  if (type == DType::int8) return std::isnan(value) ? 0 : std::clamp(value, -128.0, 127.0);
  const double largest = format_of(type).largest;
  return size_of(type) == 1 && !std::isnan(value) ? std::clamp(value, -largest, largest) : value;
}

}  // namespace

double decode(DType type, uint32_t code) {
  if (type == DType::int8) return static_cast<int8_t>(code);
  const Format format = format_of(type);
  const uint32_t field = code % format.sign() >> format.mantissa_bits;
  const uint32_t mantissa = code % (1U << format.mantissa_bits);
  double size = std::ldexp(
      mantissa + (field > 0 ? 1U << format.mantissa_bits : 0),
      static_cast<int>(std::max(field, 1U)) - 1 + format.least_exponent() - format.mantissa_bits);
  if (size > format.largest) size = mantissa == 0 ? INFINITY : NAN;
  return code < format.sign() ? size : -size;
}

uint32_t encode(DType type, double value) {
  value = saturated(type, value);
  if (type == DType::int8) return static_cast<uint8_t>(std::lrint(value));
  const Format format = format_of(type);
  const uint32_t sign = std::signbit(value) ? format.sign() : 0;
  const uint32_t infinity = format.sign() - (1U << format.mantissa_bits);
  if (std::isnan(value)) return sign | (format.sign() - 1);
  if (std::abs(value) > 2 * format.largest) return sign | infinity;
  const int exponent = exponent_of(format, value);
  const auto steps = static_cast<uint32_t>(
      std::lrint(std::ldexp(std::abs(value), format.mantissa_bits - exponent)));
  const uint32_t code =
      steps + (static_cast<uint32_t>(exponent - format.least_exponent()) << format.mantissa_bits);
  return sign | (size_of(type) == 1 ? code : std::min(code, infinity));
}

double step_at(DType type, double value) {
  if (type == DType::int8) return 1;
  const Format format = format_of(type);
  return std::ldexp(1.0, exponent_of(format, value) - format.mantissa_bits);
}

Array::Array(DType type, const Dims& sizes) : Tensor(nullptr, type, sizes) { allocate(true); }

Array::Array(DType type, const Dims& sizes, Spacing spacing, Random& random)
    : Tensor(nullptr, type, sizes) {
  int64_t stride = spacing == Spacing::everywhere ? 2 : 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    const bool loose = spacing == Spacing::everywhere ||
                       (spacing == Spacing::page_gaps && axis == 0) ||
                       (spacing == Spacing::gaps && axis < rank() - 1);
    if (loose && axis < rank() - 1) stride += random.pick({0, 1, 8, 64});
    strides[axis] = loose && random.one_in(4) ? -stride : stride;
    stride *= shape[axis];
  }
  allocate(random.one_in(2));
}

void Array::allocate(bool guard_after) {
  if (elements() == 0) return;
  int64_t below = 0;
  int64_t size = size_of(dtype);
  for (int axis = 0; axis < rank(); ++axis) {
    const int64_t reach = strides[axis] * (shape[axis] - 1) * size_of(dtype);
    below -= std::min<int64_t>(reach, 0);
    size += std::abs(reach);
  }
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t usable = (size + page - 1) / page * page;
  const size_t mapped = usable + 2 * page;
  void* start = mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mapping_ = {start, [mapped](void* held) { munmap(held, mapped); }};
  std::byte* first = static_cast<std::byte*>(start) + page;
  if (start == MAP_FAILED || mprotect(first, usable, PROT_READ | PROT_WRITE) != 0)
    throw std::bad_alloc();
  memory_ = {guard_after ? first + usable - size : first, static_cast<size_t>(size)};
  data = memory_.data() + below;
  reset();
}

void Array::reset(std::byte value) const { std::ranges::fill(memory_, value); }

std::byte* Array::address(int64_t position) const {
  int64_t offset = 0;
  for (int axis = rank() - 1; axis >= 0; position /= shape[axis--])
    offset += position % shape[axis] * strides[axis];
  return static_cast<std::byte*>(data) + offset * size_of(dtype);
}

uint32_t Array::code(int64_t position) const {
  uint32_t bits = 0;
  std::memcpy(&bits, address(position), size_of(dtype));
  return bits;
}

void Array::set(int64_t position, double value) const {
  const bool is_whole = !is_floating(dtype) && dtype != DType::int8;
  const int64_t bits = is_whole ? static_cast<int64_t>(value) : encode(dtype, value);
  std::memcpy(address(position), &bits, size_of(dtype));
}

const Array& Array::fill(const std::function<double(int64_t)>& value) const {
  for (int64_t position = 0; position < elements(); ++position) set(position, value(position));
  return *this;
}

const Array& Array::fill(double value) const {
  return fill([=](int64_t) { return value; });
}

std::vector<double> Array::row(int64_t index) const {
  std::vector<double> values(shape[-1]);
  for (int64_t d = 0; d < shape[-1]; ++d) values[d] = get(index * shape[-1] + d);
  return values;
}

testing::AssertionResult Array::only_wrote(const std::vector<int64_t>& positions) const {
  std::vector<std::byte> rest = bytes();
  for (const int64_t position : positions) {
    std::fill_n(rest.begin() + (address(position) - memory_.data()), size_of(dtype), kSentinel);
  }
  const auto stray = std::ranges::find_if(rest, [](std::byte byte) { return byte != kSentinel; });
  if (stray == rest.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "a stray write at byte " << stray - rest.begin();
}

Array random_array(DType type, const Dims& shape, Random& random, double low, double high) {
  const Array array(type, shape,
                    random.pick({Spacing::dense, Spacing::dense, Spacing::gaps, Spacing::gaps,
                                 Spacing::everywhere}),
                    random);
  return array.fill([&](int64_t) { return random.real(low, high); });
}

Array indices(const std::vector<int64_t>& values) {
  return Array(DType::int64, {std::ssize(values)}).fill([&](int64_t i) {
    return static_cast<double>(values[i]);
  });
}

ExactRow exact(const std::vector<double>& x) {
  ExactRow row;
  for (const double value : x) row.push_back({value, 0});
  return row;
}

ExactRow exact_norm(const std::vector<double>& x, const std::vector<double>& gamma,
                    double epsilon) {
  double mean = 0;
  for (const double value : x) mean += value * value / static_cast<double>(x.size());
  ExactRow row;
  for (size_t d = 0; d < x.size(); ++d) {
    const double value = x[d] * gamma[d] / std::sqrt(mean + epsilon);
    row.push_back({value, std::abs(value)});
  }
  return row;
}

ExactRow exact_rope(ExactRow x, const std::vector<double>& cos, const std::vector<double>& sin,
                    RopeStyle style, int64_t part) {
  const ExactRow given = x;
  const int64_t half = part / 2;
  for (int64_t at = 0; at < std::ssize(cos); ++at) {
    const int64_t p = at % part;
    const int64_t pair = style == RopeStyle::pairs ? p / 2 : p % half;
    const bool is_second = style == RopeStyle::pairs ? p % 2 == 1 : p >= half;
    const Exact* run = &given[at - p];
    const double a = run[style == RopeStyle::halves ? pair : 2 * pair].value;
    const double b = run[style == RopeStyle::halves ? half + pair : 2 * pair + 1].value;
    const double kept = (is_second ? b : a) * cos[at];
    const double turned = (is_second ? a : -b) * sin[at];
    x[at] = {kept + turned, std::max(std::abs(kept), std::abs(turned))};
  }
  return x;
}

testing::AssertionResult is_close(DType type, double got, Exact expected) {
  const double value = saturated(type, expected.value);
  if (std::isnan(value)
          ? std::isnan(got)
          : std::abs(got - value) <= step_at(type, value) / 2 + 1e-5 * expected.size) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << name_of(type) << ": expected " << value << ", got " << got;
}

testing::AssertionResult is_close(const Array& array, int64_t position, Exact expected) {
  auto result = is_close(array.dtype, array.get(position), expected);
  return result ? result : result << " at " << position;
}

testing::AssertionResult row_is_close(const Array& array, int64_t row, const ExactRow& expected,
                                      std::vector<int64_t>& written) {
  for (int64_t d = 0; d < std::ssize(expected); ++d) {
    written.push_back(row * array.shape[-1] + d);
    if (auto result = is_close(array, written.back(), expected[d]); !result) return result;
  }
  return testing::AssertionSuccess();
}

void for_each_seed(int count, const std::function<void(Random&)>& body) {
  const char* percent = std::getenv("LATENTOPS_TEST_PERCENT");
  if (percent != nullptr) count = std::max(1, count * std::stoi(percent) / 100);
  // Each call in a test has seeds of its own, so that a loop over types does not repeat its cases.
  static std::string test;
  static uint64_t seed = 0;
  const std::string name = testing::UnitTest::GetInstance()->current_test_info()->name();
  if (std::exchange(test, name) != name) seed = 0;
  for (int i = 0; i < count && !testing::Test::HasFailure(); ++i) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed++);
    body(random);
  }
}

std::vector<std::string> isas() {
  std::vector<std::string> names = {"portable"};
#if defined(__x86_64__)
  names.insert(names.end(), {"avx2", "avx512", "avx512_bf16", "amx"});
#elif defined(__aarch64__)
  names.insert(names.end(), {"neon", "neon_bf16"});
#endif
  return names;
}

std::vector<std::string> backends(bool with_cuda) {
  std::vector<std::string> names = isas();
  names.insert(names.begin(), "reference");
  if (with_cuda) names.emplace_back("cuda");
  return names;
}

bool is_on_cuda() { return on_cuda; }

#ifndef LATENTOPS_HAS_CUDA
bool has_gpu() { return false; }
void run_on_gpu(const Operator& /*op*/, const void* /*args*/) { FAIL() << "this build lacks CUDA"; }
#endif

void run_on_backend(const Operator& op, const void* args, Context context) {
  if (is_on_cuda()) return run_on_gpu(op, args);
  const size_t bytes = op.workspace_size(args, context);
  const Array workspace(DType::uint8, {static_cast<int64_t>(bytes)});
  workspace.reset(std::byte{0xff});
  context.workspace = {static_cast<std::byte*>(workspace.data), bytes};
  op.run(args, context);
}

std::vector<int64_t> with_sure_winners(std::vector<int64_t> slots,
                                       const std::function<int64_t(int64_t)>& place_of) {
  std::set<int64_t> taken;
  for (int64_t token = std::ssize(slots) - 1; token >= 0 && is_on_cuda(); --token) {
    if (slots[token] >= 0 && !taken.insert(place_of ? place_of(token) : slots[token]).second)
      slots[token] = -1;
  }
  return slots;
}

void OnBackend::SetUp() {
  on_cuda = GetParam() == "cuda";
  if (on_cuda && !has_gpu()) GTEST_SKIP() << "this machine or build lacks cuda";
  if (on_cuda || GetParam() == "reference") return;
  set_max_isa(GetParam());
  if (isa() != GetParam()) GTEST_SKIP() << "this machine or build lacks " << GetParam();
}

void OnBackend::TearDown() {
  on_cuda = false;
  set_max_isa(isa_before_);
  set_streaming("auto");
}

Context CountingPool::context(int threads) {
  workers = 1;
  const auto run = [](void* pool, int count, void (*work)(void*, int), void* job) {
    static_cast<CountingPool*>(pool)->workers = count;
    std::vector<std::jthread> started;
    started.reserve(count);
    for (int worker = 0; worker < count; ++worker) started.emplace_back(work, job, worker);
  };
  return {.threads = threads, .parallel_for = run, .pool = this};
}

std::string refusal(ErrorKind kind, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    return error.what();
  }
  return "no error";
}

}  // namespace latentops::test
