// The layer, group and added norms, and the activations that they share.
#include <numbers>

#include "differences.h"

namespace latentops::test {
namespace {

using Function = double (*)(double);

double unchanged(double x) { return x; }
double exact_silu(double x) { return x / (1 + std::exp(-x)); }
double exact_gelu(double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }
// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel.
double exact_tanh_gelu(double x) {
  return x / (1 + std::exp(-2 * std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

// One of the five centring norms. x is [images, pixels, channels].
struct NormCase {
  NormCase(Random& random, DType type, const Dims& shape, int64_t group_count, double mean = 0)
      : groups(group_count),
        function(groups > 0 ? random.pick<Function>({unchanged, exact_silu})
                            : random.pick<Function>({unchanged, exact_gelu, exact_tanh_gelu})),
        x(random_array(type, shape, random, mean - 2, mean + 2)) {
    for (Array* each : {&weight, &bias}) {
      if (!random.one_in(4))
        *each = random_array(random.pick({type, DType::fp32}), {shape[2]}, random);
    }
  }

  // Calls use(args) with the operator's own struct around these tensors.
  template <class Use>
  void with_args(Use use) const {
    const auto by = function == exact_gelu ? Approximation::none : Approximation::tanh;
    if (groups > 0 && function == unchanged)
      return use(GroupNormArgs{x, groups, weight, bias, epsilon});
    if (groups > 0) return use(GroupNormSiluArgs{x, groups, weight, bias, epsilon});
    if (function == unchanged) return use(LayerNormArgs{x, weight, bias, epsilon});
    use(LayerNormGeluArgs{x, weight, bias, epsilon, by});
  }

  int64_t set_of(int64_t i) const {
    const int64_t channels = x.shape[2];
    if (groups == 0) return i / channels;
    return i / channels / x.shape[1] * groups + i % channels / (channels / groups);
  }

  // `at` holds the values of x, weight and bias.
  ExactRow expected(const std::vector<Values>& at) const {
    const int64_t count = x.elements();
    if (count == 0) return {};
    const int64_t sets = set_of(count - 1) + 1;
    const double size = static_cast<double>(count) / static_cast<double>(sets);
    Values sum(sets);
    Values squares(sets);
    for (int64_t i = 0; i < count; ++i) sum[set_of(i)] += at[0][i];
    const auto centred = [&](int64_t i) { return at[0][i] - sum[set_of(i)] / size; };
    for (int64_t i = 0; i < count; ++i) squares[set_of(i)] += centred(i) * centred(i);
    ExactRow all;
    for (int64_t i = 0; i < count; ++i) {
      const double factor = weight ? at[1][i % x.shape[2]] : 1;
      const double shift = bias ? at[2][i % x.shape[2]] : 0;
      const double normal = centred(i) / std::sqrt(squares[set_of(i)] / size + epsilon);
      all.push_back({function(normal * factor + shift),
                     (1 + std::abs(normal)) * std::abs(factor) + std::abs(shift)});
    }
    return all;
  }

  Array run_into(const Array& out, const Context& context) const {
    with_args([&](auto args) {
      args.out = out;
      run_in_exact_workspace(args, context);
    });
    return out;
  }

  void expect_right(const Array& out) const {
    const ExactRow all = expected({values_of(x), values_of(weight), values_of(bias)});
    std::vector<int64_t> written;
    for (int64_t i = 0; i < x.elements(); written.push_back(i++))
      ASSERT_TRUE(is_close(out, i, all[i]));
    EXPECT_TRUE(out.only_wrote(written));
  }

  int64_t groups;  // 0 for a layer norm
  Function function;
  Array x;
  Array weight;
  Array bias;
  double epsilon = 1e-5;
};

NormCase random_case(Random& random, int64_t most_pixels, int64_t most_width) {
  const int64_t groups = random.pick({0, 0, 0, 1, 2, 5});
  const int64_t channels =
      std::max<int64_t>(groups, 1) * random.between(0, most_width / (groups + 1));
  return {random,
          kFloats[random.between(0, 2)],
          {random.between(1, 2), random.between(0, most_pixels), channels},
          groups};
}

using Norms = OnBackend;
LATENTOPS_ON_EACH_BACKEND(Norms);

TEST_P(Norms, TakeAnySizeAndStrides) {
  for_each_seed(150, [](Random& random) {
    const NormCase each =
        random.one_in(6) ? random_case(random, 2, 2500) : random_case(random, 21, 150);
    set_streaming(random.pick({"always", "never"}));
    const Array out(each.x.dtype, each.x.shape, random.pick({Spacing::dense, Spacing::gaps}),
                    random);
    each.expect_right(each.run_into(out, context()));
  });
}

// A variance from sums of squares in fp32 would have no digit right.
TEST_P(Norms, StayAccurateAroundALargeMean) {
  for_each_seed(20, [](Random& random) {
    const NormCase each(random, DType::fp32, {2, random.between(1, 90), 70}, random.pick({0, 7}),
                        random.pick({-3e4, 1e6}));
    if (random.one_in(2)) each.x.set(0, 0);  // The first value is no guide to the rest.
    each.expect_right(each.run_into(Array(DType::fp32, each.x.shape), context()));
  });
}

// Epsilon outweighs both the spread and the mean's square, so the results are about 1e-4.
TEST_P(Norms, StayAccurateOnNearlyConstantRowsOfSmallValues) {
  for_each_seed(10, [](Random& random) {
    NormCase each(random, DType::fp32, {1, 5, 768}, random.pick({0, 3}));
    each.function = unchanged;
    each.weight = each.bias = {};
    each.x.fill([&](int64_t) { return 0.004 + random.real(-1e-6, 1e-6); });
    const Array out = each.run_into(Array(DType::fp32, each.x.shape), context());
    const ExactRow exact = each.expected({values_of(each.x), {}, {}});
    for (int64_t i = 0; i < each.x.elements(); ++i) ASSERT_NEAR(out.get(i), exact[i].value, 1e-9);
  });
}

TEST_P(Norms, TakeValuesWhoseSquaresOverflowOrVanish) {
  for_each_seed(24, [](Random& random) {
    NormCase each(random, random.pick({DType::fp32, DType::bf16}), {2, 5, 48}, random.pick({0, 3}));
    const double factor = random.pick({1e37, 1e19, 1e-25});
    each.x.fill([&](int64_t) { return factor * random.real(-2, 2); });
    each.epsilon = 0;
    each.expect_right(each.run_into(Array(each.x.dtype, each.x.shape), context()));
  });
}

TEST_P(Norms, KeepANanWithinItsRowOrGroup) {
  for_each_seed(12, [](Random& random) {
    const NormCase each(random, DType::fp32, {2, 5, 36}, random.pick({0, 6}));
    const int64_t spoilt = random.between(0, 359);
    each.x.set(spoilt, random.pick({NAN, INFINITY}));
    const Array out = each.run_into(Array(DType::fp32, each.x.shape), context());
    for (int64_t i = 0; i < 360; ++i)
      ASSERT_EQ(std::isnan(out.get(i)), each.set_of(i) == each.set_of(spoilt)) << i;
  });
}

TEST_P(Norms, GiveTheSameBitsOnAnyThreads) {
  for (const int64_t groups : {0, 32}) {
    Random random(groups);
    const NormCase each(random, DType::fp32, {1, 700, 320}, groups, 1);
    const Array alone = each.run_into(Array(DType::fp32, each.x.shape), context(1));
    each.expect_right(alone);
    EXPECT_TRUE(each.run_into(Array(DType::fp32, each.x.shape), context(3)).bytes() ==
                alone.bytes());
  }
}

TEST_P(Norms, HaveGradientsThatAreTheirSlopes) {
  for_each_seed(60, [](Random& random) {
    NormCase each = random_case(random, 3, 24);
    each.epsilon = 0.1;
    const std::vector inputs = {each.x, each.weight, each.bias};
    const Array grad = random_array(each.x.dtype, each.x.shape, random);
    std::vector<Array> found(3);
    std::ranges::transform(inputs, found.begin(),
                           [&](const Array& input) { return maybe_gradient_of(input, random); });
    each.with_args([&]<class Args>(const Args& args) {
      run_backward(args, Args{.x = found[0], .weight = found[1], .bias = found[2], .out = grad},
                   context());
    });
    expect_slopes(inputs, found, [&, weights = values_of(grad)](const auto& at) {
      return dot(each.expected(at), weights, 0);
    });
  });
}

TEST_P(Norms, AddRmsNormNormalisesTheSumBeforeItIsRounded) {
  for_each_seed(60, [](Random& random) {
    const DType type = kFloats[random.between(0, 2)];
    const int64_t width = random.between(0, random.pick({70, 2500}));
    const Dims shape = {random.between(0, 9), width};
    const Array x = random_array(type, shape, random);
    const Array residual = random_array(type, shape, random);
    const Array gamma = random_array(random.pick({type, DType::fp32}), {width}, random);
    const Array out(type, shape, Spacing::gaps, random);
    const Array sum(type, shape, Spacing::gaps, random);
    run_in_exact_workspace(AddRmsNormArgs{x, residual, gamma, 0.01, out, sum}, context());
    std::array<std::vector<int64_t>, 2> written;
    for (int64_t row = 0; row < shape[0]; ++row) {
      Values total = x.row(row);
      std::ranges::transform(total, residual.row(row), total.begin(), std::plus{});
      ASSERT_TRUE(row_is_close(sum, row, exact(total), written[0]));
      ASSERT_TRUE(row_is_close(out, row, exact_norm(total, values_of(gamma), 0.01), written[1]));
    }
    EXPECT_TRUE(sum.only_wrote(written[0]));
    EXPECT_TRUE(out.only_wrote(written[1]));
  });
}

TEST_P(Norms, AddRmsNormHasAGradientThroughBothResults) {
  for_each_seed(30, [](Random& random) {
    const int64_t width = random.between(1, 40);
    const auto some = [&](const Dims& shape) { return random_array(DType::fp32, shape, random); };
    const std::vector inputs = {some({3, width}), some({3, width}), some({width})};
    const std::vector grads = {some({3, width}), some({3, width})};
    const Array sum =
        some({3, width}).fill([&](int64_t i) { return inputs[0].get(i) + inputs[1].get(i); });
    std::vector<Array> found(3);
    std::ranges::transform(inputs, found.begin(),
                           [&](const Array& input) { return maybe_gradient_of(input, random); });
    run_backward<AddRmsNormArgs>({.gamma = inputs[2], .epsilon = 0.1, .sum = sum},
                                 {found[0], found[1], found[2], 0, grads[0], grads[1]}, context());
    expect_slopes(inputs, found, [&](const auto& at) {
      Values total = at[0];
      std::ranges::transform(total, at[1], total.begin(), std::plus{});
      double loss = dot(exact(total), values_of(grads[1]), 0);
      for (int64_t row = 0; row < 3; ++row)
        loss += dot(exact_norm(part_of(total, row, width), at[2], 0.1), values_of(grads[0]), row);
      return loss;
    });
  });
}

// Each group of six channels is of another kind, and must not disturb the others.
TEST_P(Norms, AGroupIsRightWhateverItsNeighboursHold) {
  Random random(1);
  const Array normal = random_array(DType::fp32, {1, 25, 6}, random);
  const Array x = Array(DType::fp32, {1, 25, 30}).fill([&](int64_t i) {
    const double value = normal.get(i / 30 * 6 + i % 6);
    const std::array<double, 5> kinds = {value, 3e30, i == 402 ? NAN : value, value * 0x1p100,
                                         i == 24 ? INFINITY : value};
    return kinds.at(i % 30 / 6);
  });
  double mean = 0;
  double variance = 0;
  for (int64_t i = 0; i < 150; ++i) mean += normal.get(i) / 150;
  for (int64_t i = 0; i < 150; ++i) variance += std::pow(normal.get(i) - mean, 2) / 150;
  for (const double epsilon : {1e-20, 1e-300}) {
    const Array out(DType::fp32, x.shape);
    run_in_exact_workspace(GroupNormArgs{.x = x, .groups = 5, .epsilon = epsilon, .out = out},
                           context());
    for (int64_t i = 0; i < 150; ++i) {
      const int64_t first = i / 6 * 30 + i % 6;
      const Exact expected = {(normal.get(i) - mean) / std::sqrt(variance), 1};
      ASSERT_TRUE(is_close(out, first, expected));
      ASSERT_EQ(out.get(first + 6), 0);
      ASSERT_TRUE(std::isnan(out.get(first + 12)));
      ASSERT_TRUE(is_close(out, first + 18, expected));
      ASSERT_TRUE(std::isnan(out.get(first + 24)));
    }
  }
}

using Activations = OnBackend;
LATENTOPS_ON_EACH_BACKEND(Activations);

template <class Use>
void for_each_activation(const Array& x, Use use) {
  use(SiluArgs{x}, exact_silu);
  use(GeluArgs{x}, exact_gelu);
  use(GeluArgs{x, Approximation::tanh}, exact_tanh_gelu);
}

// Within 1e-5 of the value, or 1e-10.
TEST_P(Activations, AreAccurateFarIntoTheirTails) {
  for_each_seed(15, [](Random& random) {
    const DType type = kFloats[random.between(0, 2)];
    const double reach = random.pick({1e-3, 3.0, 12.0, 6e4});
    const Array x = random_array(type, {3, random.between(0, 1500)}, random, -reach, reach);
    for_each_activation(x, [&](auto args, Function function) {
      const Array out(type, x.shape);
      args.out = out;
      run_in_exact_workspace(args, context());
      for (int64_t i = 0; i < x.elements(); ++i) {
        const double value = function(x.get(i));
        ASSERT_TRUE(is_close(out, i, {value, std::max(std::abs(value), 1e-5)})) << x.get(i);
      }
    });
  });
}

TEST_P(Activations, AreRightAtTheEnds) {
  const std::array<double, 5> ends = {-3e38, 0, 3e38, INFINITY, NAN};
  const Array x = Array(DType::fp32, {5}).fill([&](int64_t i) { return ends.at(i); });
  for_each_activation(x, [&](auto args, Function) {
    const Array out(DType::fp32, {5});
    args.out = out;
    run_in_exact_workspace(args, context());
    EXPECT_NEAR(out.get(0), 0, 1e-10);
    for (const int i : {1, 2, 3}) EXPECT_EQ(out.get(i), x.get(i));
    EXPECT_TRUE(std::isnan(out.get(4)));
  });
}

TEST_P(Activations, HaveGradientsThatAreTheirSlopes) {
  for_each_seed(12, [](Random& random) {
    const Array x = random_array(kFloats[random.between(0, 2)], {2, 37}, random, -7, 7);
    const Array grad = random_array(x.dtype, x.shape, random);
    for_each_activation(x, [&]<class Args>(const Args& args, Function function) {
      const Array found(x.dtype, x.shape);
      run_backward(args, Args{.x = found, .out = grad}, context());
      expect_slopes({x}, {found}, [&, weights = values_of(grad)](std::vector<Values> at) {
        std::ranges::transform(at[0], at[0].begin(), function);
        return dot(exact(at[0]), weights, 0);
      });
    });
  });
}

}  // namespace
}  // namespace latentops::test
