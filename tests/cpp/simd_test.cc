// The public vector layer, through a plug-in's path: its maths, and its two loops.
#include <bit>
#include <cmath>

#include "latentops/plugin.h"
#include "plugins/adapt.h"
#include "simd/probe.h"
#include "support.h"

namespace latentops::test {
namespace {

Declaration declare_probe() {
  constexpr std::array kTried = {DType::fp16, DType::bf16, DType::fp32, DType::fp64};
  Schema<ProbeArgs> schema;
  schema.input("a", schema.args.a, kTried);
  schema.optional_input("b", schema.args.b, kTried);
  schema.optional_updated("first", schema.args.first, kTried);
  schema.optional_updated("second", schema.args.second, kTried);
  schema.option("probe", schema.args.probe);
  schema.option("in_place", schema.args.in_place);
  add_simd_kernels(schema);
  return schema.finish();
}

void run_probe(Probe probe, ProbeArgs args, int threads = 1) {
  static const auto* const exported = new Exported("simd tests", {declare_probe});
  static const auto names = register_plugin(adapt(&exported->info()), false);
  args.probe = static_cast<int64_t>(probe);
  run_on_backend(find_operator(names.front()), &args, {.threads = threads});
}

Array floats(const std::vector<float>& values) {
  return Array(DType::fp32, {std::ssize(values)}).fill([&](int64_t i) { return values[i]; });
}

// Equal, with the sign of a zero, or both NaN.
bool is_same_number(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

// A random shape that broadcasts to this one.
Dims narrowed(const Dims& shape, Random& random) {
  if (random.one_in(2)) return shape;
  Dims own(std::span(shape.begin() + random.between(0, shape.rank()), shape.end()));
  for (int axis = 0; axis < own.rank(); ++axis) own[axis] = random.one_in(3) ? 1 : own[axis];
  return own;
}

double broadcast_value(const Array& array, const Dims& shape, int64_t position) {
  int64_t own = 0;
  int64_t step = 1;
  for (int axis = -1; axis >= -array.rank(); position /= shape[axis--]) {
    own += array.shape[axis] == 1 ? 0 : position % shape[axis] * step;
    step *= array.shape[axis];
  }
  return array.get(own);
}

// Tensors of any types and strides, for a loop over a random shape. An output may be absent.
struct LoopCase {
  LoopCase(Random& random, bool second_is_narrow)
      : shape(random.pick({Dims{random.between(1, 200)}, Dims{3, 1, random.between(900, 2100)},
                           Dims{2, 5, 64 * random.between(1, 3)}, Dims{4, 9, 1},
                           Dims{2, 7, random.between(2, 40)}, Dims{6, random.between(250, 530)}})) {
    const auto type = [&] { return kFloats[random.between(0, 2)]; };
    const auto output = [&](const Dims& sizes) {
      return Array(type(), sizes, random.pick({Spacing::dense, Spacing::gaps}), random);
    };
    a = random_array(type(), shape, random);
    b = random_array(type(), narrowed(shape, random), random);
    Dims narrow = shape;
    narrow[-1] = second_is_narrow ? 1 : shape[-1];
    const int64_t absent = random.between(0, 4);
    if (absent != 0) first = output(shape);
    if (absent != 1) second = output(narrow);
    set_streaming(random.pick({"always", "never"}));
    in_place = first && random.one_in(3);
    for (int64_t i = 0; in_place && i < a.elements(); ++i) {
      a.set(i, static_cast<double>(random.between(-64, 64)) / 32);  // which every type holds
      first.set(i, a.get(i));
    }
  }

  ProbeArgs args() const { return {a, b, first, second, 0, in_place}; }

  double b_at(int64_t position) const { return broadcast_value(b, shape, position); }

  Dims shape;
  Array a;
  Array b;
  Array first;
  Array second;
  bool in_place = false;
};

void expect_filled(const Array& output, const std::function<Exact(int64_t)>& expected) {
  if (!output) return;
  std::vector<int64_t> written;
  for (int64_t i = 0; i < output.elements(); written.push_back(i++))
    ASSERT_TRUE(is_close(output, i, expected(i)));
  EXPECT_TRUE(output.only_wrote(written));
}

struct Definition {
  Probe probe;
  double (*exact)(double x);
  double busy;   // the function changes most within this distance of 0
  double units;  // in the last place, as docs/vector-kernels.md promises
};

constexpr std::array<Definition, 6> kDefinitions = {{
    {Probe::exp, [](double x) { return std::exp(x); }, 110, 1.5},
    {Probe::log, [](double x) { return std::log(x); }, 3, 1.5},
    {Probe::tanh, [](double x) { return std::tanh(x); }, 11, 3},
    {Probe::erf, [](double x) { return std::erf(x); }, 5, 2},
    {Probe::sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }, 110, 3},
    {Probe::sqrt, [](double x) { return std::sqrt(x); }, 4, 0.5},
}};

using Simd = OnBackend;
INSTANTIATE_TEST_SUITE_P(, Simd, testing::ValuesIn([] {
                           std::vector<std::string> names = isas();
                           names.emplace_back("cuda");
                           return names;
                         }()),
                         [](const auto& each) { return each.param; });

TEST_P(Simd, FunctionsKeepTheirErrorBoundsOverAllOfFp32) {
  for_each_seed(10, [](Random& random) {
    for (const Definition& function : kDefinitions) {
      const Array x = Array(DType::fp32, {1001}).fill([&](int64_t i) -> double {
        const auto any = std::bit_cast<float>(static_cast<uint32_t>(random.between(0, UINT32_MAX)));
        return i % 2 == 0 ? any : random.real(-function.busy, function.busy);
      });
      const Array y(DType::fp32, x.shape);
      run_probe(function.probe, {.a = x, .first = y});
      for (int64_t i = 0; i < x.elements(); ++i) {
        const double exact = function.exact(x.get(i));
        SCOPED_TRACE(text("probe ", static_cast<int>(function.probe), " of ", x.get(i)));
        if (function.probe == Probe::exp && exact < 0x1p-125 && y.get(i) == 0) continue;
        if (std::isfinite(static_cast<float>(exact))) {
          ASSERT_NEAR(y.get(i), exact, function.units * step_at(DType::fp32, exact));
        } else {
          ASSERT_TRUE(is_same_number(y.get(i), static_cast<float>(exact)));
        }
      }
    }
  });
}

TEST_P(Simd, FunctionsAreExactAtTheEnds) {
  const Array x = floats({-INFINITY, -0.0F, 0, INFINITY, NAN});
  const Array y(DType::fp32, x.shape);
  for (const Definition& function : kDefinitions) {
    run_probe(function.probe, {.a = x, .first = y});
    for (int64_t i = 0; i < x.elements(); ++i)
      EXPECT_TRUE(is_same_number(y.get(i), function.exact(x.get(i))))
          << "probe " << static_cast<int>(function.probe) << " of " << x.get(i);
  }
}

TEST_P(Simd, ComparisonsAndExtremesTreatNanAsNumPyDoes) {
  const Array a = floats({1, 2, -3, NAN, 1});
  const Array b = floats({2, 2, -4, 1, NAN});
  const Array first(DType::fp32, a.shape);
  const Array second(DType::fp32, a.shape);
  run_probe(Probe::comparisons, {a, b, first, second});
  EXPECT_EQ(first.row(0), (std::vector<double>{0b100011, 0b011010, 0b101100, 0b100000, 0b100000}));
  EXPECT_EQ(second.row(0), (std::vector<double>{0b011, 0b011, 0b100, 0b110, 0b010}));
  run_probe(Probe::extremes, {a, b, first, second});
  EXPECT_TRUE(
      std::ranges::equal(first.row(0), std::array{1.F, 2.F, -4.F, NAN, NAN}, is_same_number));
  EXPECT_TRUE(
      std::ranges::equal(second.row(0), std::array{2.F, 2.F, -3.F, NAN, NAN}, is_same_number));
}

TEST_P(Simd, MapValuesTakesAnyTypesStridesAndBroadcasts) {
  for_each_seed(80, [](Random& random) {
    const LoopCase given(random, false);
    run_probe(Probe::arithmetic, given.args(), 3);
    expect_filled(given.first,
                  [&](int64_t i) { return Exact{given.a.get(i) * given.b_at(i) + 1, 1}; });
    expect_filled(given.second, [&](int64_t i) {
      return Exact{std::abs(given.a.get(i) - given.b_at(i)) / 2, 1};
    });
  });
}

TEST_P(Simd, MapRowsTakesThemTooAndMayGiveOneValueForARow) {
  for_each_seed(80, [](Random& random) {
    const LoopCase given(random, random.one_in(2));
    run_probe(Probe::rows, given.args(), 3);
    const int64_t width = given.shape[-1];
    std::vector<double> means(given.a.elements() / width);
    std::vector<double> tops(means.size(), -kWideInfinity);
    for (int64_t i = 0; i < given.a.elements(); ++i) {
      means[i / width] += (given.a.get(i) + 1) / static_cast<double>(width);
      tops[i / width] = std::max(tops[i / width], given.a.get(i) * given.b_at(i) - 5);
    }
    expect_filled(given.first, [&](int64_t i) {
      return Exact{given.a.get(i) * given.b_at(i) - means[i / width], 1};
    });
    expect_filled(given.second,
                  [&](int64_t i) { return Exact{tops[i / given.second.shape[-1]], 1}; });
  });
}

TEST_P(Simd, ARowsBitsDependOnNeitherItsNeighboursNorItsStrides) {
  for_each_seed(20, [](Random& random) {
    const Dims shape = {6, random.pick({random.between(1, 512), random.between(513, 2200)})};
    const Array strided = Array(DType::fp32, shape, Spacing::everywhere, random);
    strided.fill([&](int64_t) { return random.real(-9, 9); });
    const Array dense = Array(DType::fp32, shape).fill([&](int64_t i) { return strided.get(i); });
    const Array together(DType::fp32, shape);
    const Array alone(DType::fp32, shape);
    run_probe(Probe::rows, {strided, strided, together});
    for (int64_t row = 0; row < shape[0]; ++row) {
      const Tensor input = dense.slice(0, row, row + 1);
      run_probe(Probe::rows, {input, input, alone.slice(0, row, row + 1)});
      EXPECT_EQ(alone.row(row), together.row(row));
    }
  });
}

TEST_P(Simd, AValueForEachRowMayBeUpdatedInPlace) {
  for (const int64_t width : {1, 40, 300, 2200}) {
    const Array a = Array(DType::fp32, {5, width}).fill(1.0);
    const Array first(DType::fp32, a.shape);
    const Array sums = Array(DType::fp32, {5, 1}).fill(2.0);
    run_probe(Probe::running_sum, {.a = a, .first = first, .second = sums});
    for (int64_t row = 0; row < 5; ++row) {
      EXPECT_EQ(first.row(row), std::vector<double>(width, 3));
      EXPECT_EQ(sums.get(row), 2 + width);
    }
  }
}

TEST_P(Simd, ALoopWithNoOutputDoesNothing) {
  const Array a = Array(DType::fp32, {3, 4}).fill(1.0);
  for (const Probe probe : {Probe::arithmetic, Probe::rows})
    EXPECT_NO_THROW(run_probe(probe, {a, a}));
}

TEST_P(Simd, ARowsMaximumKeepsANanAndIsMinusInfinityOfNoValues) {
  const Array one = Array(DType::fp32, Dims{}).fill(1.0);
  const Array tops(DType::fp32, {3, 1});
  const Array a = Array(DType::fp32, {3, 150}).fill(7.0);
  a.set(3, NAN);
  a.set(299, NAN);
  run_probe(Probe::rows, {.a = a, .b = one, .second = tops});
  EXPECT_TRUE(std::isnan(tops.get(0)) && std::isnan(tops.get(1)));
  EXPECT_EQ(tops.get(2), 2);
  run_probe(Probe::rows, {.a = Array(DType::fp32, {3, 0}), .b = one, .second = tops});
  for (int64_t row = 0; row < 3; ++row) EXPECT_EQ(tops.get(row), -kWideInfinity);
}

TEST_P(Simd, LoopsRefuseTensorsThatDisagreeBeforeTheyWrite) {
  const Array a = Array(DType::fp32, {3, 4}).fill(1.0);
  const Array out(DType::fp32, {3, 4});
  for (const Probe probe : {Probe::arithmetic, Probe::rows}) {
    const auto refused = [&](ErrorKind kind, const Tensor& b, const Tensor& second) {
      return refusal(kind, [&] { run_probe(probe, {a, b, out, second}); });
    };
    for (const Dims& shape : std::vector<Dims>{{3, 3}, {2, 4}, {3, 5}, {12}, {2, 3, 4}}) {
      const Array other(DType::fp32, shape);
      EXPECT_EQ(refused(ErrorKind::value, other, {}),
                text("[simd_probe] input 1 of a loop: expected a shape that broadcasts to [3, 4], "
                     "got ",
                     shape));
      EXPECT_TRUE(refused(ErrorKind::value, a, other)
                      .starts_with("[simd_probe] output 1 of a loop: expected shape [3, 4]"));
    }
    const Array wide(DType::fp64, {3, 4});
    EXPECT_TRUE(refused(ErrorKind::type, wide, {}).ends_with("fp16, bf16 or fp32, got fp64"));
    EXPECT_TRUE(refused(ErrorKind::type, a, wide).ends_with("fp16, bf16 or fp32, got fp64"));
    EXPECT_TRUE(refused(ErrorKind::type, {}, {}).ends_with("got no tensor"));
  }
  const Array column(DType::fp32, {3, 1});
  refusal(ErrorKind::value, [&] { run_probe(Probe::rows, {a.slice(1, 0, 1), a, column}); });
  EXPECT_TRUE(out.only_wrote({}));
  EXPECT_TRUE(column.only_wrote({}));
}

}  // namespace
}  // namespace latentops::test
