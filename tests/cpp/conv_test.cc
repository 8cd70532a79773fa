#include <numbers>

#include "core/operator.h"
#include "differences.h"
#include "ops/conv2d_3x3/op.h"

namespace latentops::test {
namespace {

Values exact_convolution(const Array& x, const Array& weight, const Array& bias, const Dims& out,
                         int64_t padding) {
  const Values pixels = values_of(x);
  const Values taps = values_of(weight);
  const int64_t inputs = x.shape[3];
  Values all;
  for (int64_t at = 0; at < out[0] * out[1] * out[2]; ++at) {
    for (int64_t channel = 0; channel < out[3]; ++channel) {
      double sum = bias ? bias.get(channel) : 0;
      for (int64_t tap = 0; tap < 9; ++tap) {
        const int64_t row = at / out[2] % out[1] - padding + tap / 3;
        const int64_t column = at % out[2] - padding + tap % 3;
        if (row < 0 || row >= x.shape[1] || column < 0 || column >= x.shape[2]) continue;
        const int64_t pixel = (at / (out[1] * out[2]) * x.shape[1] + row) * x.shape[2] + column;
        for (int64_t c = 0; c < inputs; ++c)
          sum += pixels[pixel * inputs + c] * taps[(channel * inputs + c) * 9 + tap];
      }
      all.push_back(sum);
    }
  }
  return all;
}

double exact_nonlinearity(Nonlinearity nonlinearity, double x) {
  const double cubic = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  const std::array all = {x, std::max(x, 0.0), x * std::erfc(-x / std::numbers::sqrt2) / 2,
                          x * (1 + std::tanh(cubic)) / 2, x / (1 + std::exp(-x))};
  return all.at(static_cast<size_t>(nonlinearity));
}

Array packed(const Array& weight, const Context& context = {}) {
  const Array out(DType::fp32, {weight.shape[0], weight.shape[1] + 1, 36});
  pack_conv2d_3x3({weight, out}, context);
  return out;
}

// fp32 arithmetic errs by a share of the results' typical size, and one rounding follows.
void expect_right(const Array& out, const Values& sums,
                  Nonlinearity nonlinearity = Nonlinearity::none) {
  double squares = 0;
  for (const double value : sums) squares += value * value;
  const double typical = std::sqrt(squares / static_cast<double>(sums.size() + 1));
  std::vector<int64_t> written;
  for (int64_t i = 0; i < out.elements(); written.push_back(i++))
    ASSERT_TRUE(is_close(out, i, {exact_nonlinearity(nonlinearity, sums[i]), 10 * typical + 1}));
  EXPECT_TRUE(out.only_wrote(written));
}

using Convolution = OnBackend;
LATENTOPS_ON_EACH_ISA(Convolution);

TEST_P(Convolution, TakesAnyImageChannelsAndStrides) {
  for_each_seed(120, [](Random& random) {
    const DType type = kFloats[random.between(0, 2)];
    const int64_t padding = random.between(0, 1);
    const int64_t most_side = random.pick({3, 9, 22});
    const auto side = [&] { return random.between(0, most_side); };
    const auto channels = [&] { return random.between(0, 330 / most_side); };
    const Dims shape = {random.pick({0, 1, 1, 1, 2, 3}), side(), side(), channels()};
    const Array x = random_array(
        type, {shape[0], shape[1] + 2 - 2 * padding, shape[2] + 2 - 2 * padding, channels()},
        random);
    const Array weight =
        random_array(random.pick({type, DType::fp32}), {shape[3], x.shape[3], 3, 3}, random, -1, 1);
    const Array bias = random.one_in(3) ? Array{} : random_array(type, {shape[3]}, random);
    const Array out(type, shape, random.pick({Spacing::dense, Spacing::gaps}), random);
    const bool packs = GetParam() != "reference" && random.one_in(2);
    const Array residual = random.one_in(2) ? Array{} : random_array(type, shape, random);
    const auto nonlinearity = static_cast<Nonlinearity>(random.between(0, 4));
    run_in_exact_workspace(Conv2d3x3Args{x, packs ? packed(weight) : weight, bias, padding, out,
                                         residual, nonlinearity},
                           context());
    Values sums = exact_convolution(x, weight, bias, shape, padding);
    for (int64_t i = 0; residual && i < residual.elements(); ++i) sums[i] += residual.get(i);
    expect_right(out, sums, nonlinearity);
  });
}

// Dense, as torch has them: contiguous, or in its channels_last format.
Array torch_weights(DType type, int64_t outputs, int64_t inputs, bool is_channels_last,
                    Random& random) {
  Array weight(type, {outputs, inputs, 3, 3});
  if (is_channels_last) weight.strides = {9 * inputs, 1, 3 * inputs, inputs};
  return weight.fill([&](int64_t) { return random.real(-1, 1); });
}

// One tile takes the direct form, and four do if the CPU multiplies in bf16. Channels end inside a
// vector, a panel and a slice, or just at the end of one.
TEST_P(Convolution, ReadsBothOfTorchsLayoutsInEachForm) {
  for_each_seed(36, [](Random& random) {
    const DType type = random.pick({DType::fp32, DType::fp16, DType::bf16, DType::bf16});
    const Dims shape = {1, random.pick({3, 4, 5}), random.pick({2, 4, 7, 9}),
                        random.pick({3, 16, 32, 37, 50})};
    const int64_t inputs = random.pick({16, 33, 128, 129, 160, 275});
    const Array x = random_array(type, {1, shape[1], shape[2], inputs}, random);
    const Array weight = torch_weights(type, shape[3], inputs, random.one_in(2), random);
    const Array out(type, shape);
    run_in_exact_workspace(Conv2d3x3Args{x, weight, {}, 1, out}, context());
    expect_right(out, exact_convolution(x, weight, {}, shape, 1));
  });
}

TEST_P(Convolution, GivesTheSameBitsWithAnyThreadsAndTiles) {
  Random random(1);
  for (const DType type : {DType::fp32, DType::bf16}) {
    for (const Dims& shape : {Dims{1, 45, 41, 20}, Dims{1, 5, 7, 170}}) {
      const Array x = random_array(type, shape, random);
      const Array weight = random_array(type, {shape[3], shape[3], 3, 3}, random);
      const Array alone(type, shape);
      run_in_exact_workspace(Conv2d3x3Args{x, weight, {}, 1, alone}, context());
      expect_right(alone, exact_convolution(x, weight, {}, shape, 1));
      Context other = context(3);
      other.tiles = {24, 32};
      const Array shared(type, shape);
      run_in_exact_workspace(Conv2d3x3Args{x, weight, {}, 1, shared}, other);
      EXPECT_TRUE(shared.bytes() == alone.bytes());
    }
  }
}

// Shapes and types, with no data.
Conv2d3x3Args described(int64_t batch, int64_t side, int64_t inputs, int64_t outputs,
                        DType type = DType::fp32) {
  return {{nullptr, type, {batch, side, side, inputs}}, {nullptr, type, {outputs, inputs, 3, 3}}};
}

TEST_P(Convolution, MultipliesInBf16OnlyWhereThatRoundsNothing) {
  if (GetParam() == "reference") return;
  using cpu::conv::Form;
  const auto form = [](const Conv2d3x3Args& args) {
    return ops::conv2d_3x3::choose_form(args, cpu::active_level());
  };
  const bool has_unit = GetParam() == "amx" || GetParam() == "neon_bf16";
  const bool has_bf16 = has_unit || GetParam() == "avx512_bf16";
  EXPECT_EQ(form(described(1, 4, 64, 64)), Form::direct);
  EXPECT_EQ(form(described(1, 8, 64, 64, DType::bf16)),
            has_bf16 ? Form::direct_bf16 : Form::winograd);
  Conv2d3x3Args large = described(1, 64, 64, 64, DType::bf16);
  EXPECT_EQ(form(large), has_unit ? Form::direct_bf16 : Form::winograd);
  EXPECT_EQ(ops::conv2d_3x3::repays_packing(large), !has_unit);
  large.weight.dtype = DType::fp32;
  EXPECT_EQ(form(large), Form::winograd);
}

TEST(ConvolutionRules, PackOnlyWeightsThatAreSmallBesideTheImages) {
  using ops::conv2d_3x3::repays_packing;
  EXPECT_TRUE(repays_packing(described(2, 64, 320, 320)));
  EXPECT_TRUE(repays_packing(described(1, 56, 64, 64)));
  EXPECT_FALSE(repays_packing(described(2, 32, 640, 640)));
  EXPECT_FALSE(repays_packing(described(8, 7, 512, 512)));
  EXPECT_FALSE(repays_packing(described(1, 512, 128, 3)));
}

TEST(ConvolutionRules, SayWhereTheHostIsFaster) {
  const auto reason = [](const Conv2d3x3Args& args) {
    return find_operator("conv2d_3x3").declines(&args, {});
  };
  EXPECT_EQ(reason(described(1, 7, 512, 512)), "");
  EXPECT_EQ(reason(described(1, 512, 128, 3)), "");
  EXPECT_TRUE(reason(described(2, 64, 4, 320)).ends_with("input channels"));
  EXPECT_TRUE(reason(described(1, 4, 64, 64)).ends_with("4 tiles of 4 x 4 pixels"));
  EXPECT_TRUE(reason(described(64, 1, 64, 64)).starts_with("the images fill less"));
}

TEST(ConvolutionWorkspace, DoesNotGrowWithTheImage) {
  for (const Dims& weight : {Dims{128, 129, 36}, Dims{128, 128, 3, 3}}) {
    const auto bytes_at = [&](int64_t side) {
      return workspace_size(Conv2d3x3Args{{nullptr, DType::fp32, {1, side, side, 128}},
                                          {nullptr, DType::fp32, weight}},
                            {.threads = 2});
    };
    EXPECT_EQ(bytes_at(64), bytes_at(4096));
    EXPECT_LT(bytes_at(64), size_t{weight.rank() == 3 ? 4U : 7U} << 20);
  }
}

TEST(ConvolutionWorkspace, HoldsNoCopyOfTheWeights) {
  EXPECT_LT(workspace_size(described(2, 8, 1280, 1280), {.threads = 1}), size_t{3} << 20);
}

TEST(PackedWeights, AreRefusedFromAnotherInstructionSetOrCut) {
  const std::string before(isa());
  const Array x = Array(DType::fp32, {1, 4, 4, 3}).fill(1);
  const Array out(DType::fp32, {1, 4, 4, 40});
  const Array weight = packed(Array(DType::fp32, {40, 3, 3, 3}).fill(1));
  const auto refused = [&](const Tensor& given) {
    return refusal(ErrorKind::value,
                   [&] { conv2d_3x3({x, given, {}, 1, out.slice(3, 0, given.shape[0])}); });
  };
  EXPECT_TRUE(refused(weight.slice(0, 0, 8)).starts_with("[conv2d_3x3] weight: expected"));
  EXPECT_TRUE(
      refused(Array(DType::fp32, weight.shape)).starts_with("[conv2d_3x3] weight: expected"));
  // After the weights: a mark, the two counts of channels, the set, and the width of its panels.
  const int64_t panel_width_at = 40 * 3 * 36 + 4;
  const double panel_width = weight.get(panel_width_at);
  weight.set(panel_width_at, 2 * panel_width);  // as on another architecture
  EXPECT_TRUE(refused(weight).ends_with("another's; pack them again"));
  weight.set(panel_width_at, panel_width);
  set_max_isa("portable");
  if (before != "portable") {
    EXPECT_EQ(refused(weight),
              "[conv2d_3x3] weight: expected weights packed for the instruction set portable, got "
              "another's; pack them again");
  }
  set_max_isa(before);
  EXPECT_TRUE(out.only_wrote({}));
}

}  // namespace
}  // namespace latentops::test
