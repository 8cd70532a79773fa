// The backward passes of rms_norm and rope.
#include "differences.h"

namespace latentops::test {
namespace {

using Backward = OnBackend;
LATENTOPS_ON_EACH_BACKEND(Backward);

TEST_P(Backward, OfRmsNormIsItsSlope) {
  for_each_seed(40, [](Random& random) {
    const DType type = kFloats[random.between(0, 2)];
    const int64_t width = random.between(0, 40);
    const int64_t rows = random.pick({0, 1, 2, 5});
    const Array x = random_array(type, {rows, 1, width}, random);
    const Array gamma = random_array(random.pick({type, DType::fp32}), {width}, random);
    const Array grad = random_array(type, x.shape, random);
    const std::vector found = {maybe_gradient_of(x, random), maybe_gradient_of(gamma, random)};
    run_backward<RmsNormArgs>({x, gamma, 0.1}, {.x = found[0], .gamma = found[1], .out = grad},
                              context());
    expect_slopes({x, gamma}, found, [&, weights = values_of(grad)](const auto& at) {
      double sum = 0;
      for (int64_t row = 0; row < rows; ++row)
        sum += dot(exact_norm(part_of(at[0], row, width), at[1], 0.1), weights, row);
      return sum;
    });
  });
}

// Values alternate between 2^63 and -2^63, whose sum of squares overflows fp32.
TEST_P(Backward, OfRmsNormSumsHugeRowsOverThreads) {
  const auto sign = [](int64_t i) { return i % 2 == 0 ? 1.0 : -1.0; };
  const Array x = Array(DType::fp32, {300, 400}).fill([&](int64_t i) { return 0x1p63 * sign(i); });
  const Array for_x(DType::fp32, x.shape);
  const Array for_gamma(DType::fp32, {400});
  run_backward<RmsNormArgs>(
      {x, Array(DType::fp32, {400}).fill(2)},
      {.x = for_x, .gamma = for_gamma, .out = Array(DType::fp32, x.shape).fill(1)}, context(3));
  EXPECT_EQ(for_x.row(299), Values(400, 0x1p-62));
  for (int64_t d = 0; d < 400; ++d) ASSERT_EQ(for_gamma.get(d), 300 * sign(d));
}

TEST_P(Backward, OfRopeIsItsSlope) {
  for_each_seed(60, [](Random& random) {
    const DType type = kFloats[random.between(0, 2)];
    const int64_t width = 2 * random.between(0, 9);
    const int64_t outer = random.between(0, 2);
    const Array x = random_array(type, {outer, 3, width}, random);
    const auto angles = [&] {
      return random_array(random.pick({type, DType::fp32}),
                          {random.pick<int64_t>({1, outer}), random.pick({1, 3}), width}, random);
    };
    const std::vector inputs = {x, angles(), angles()};
    const Array grad = random_array(type, x.shape, random);
    const RopeStyle style = kStyles[random.between(0, 2)];
    std::vector<Array> found(3);
    std::ranges::transform(inputs, found.begin(),
                           [&](const Array& each) { return maybe_gradient_of(each, random); });
    const bool inverse = random.one_in(2);
    run_backward<RopeArgs>({x, inputs[1], inputs[2], style, {}, inverse},
                           {.x = found[0], .cos = found[1], .sin = found[2], .out = grad},
                           context());
    expect_slopes(inputs, found, [&, weights = values_of(grad)](const auto& at) {
      double sum = 0;
      for (int64_t row = 0; row < 3 * outer; ++row) {
        const auto of = [&](int input) {
          const Dims& shape = inputs[input].shape;
          return part_of(at[input], row / 3 % shape[0] * shape[1] + row % shape[1], width);
        };
        // weights . R^T x = R weights . x
        sum +=
            inverse
                ? dot(exact_rope(exact(part_of(weights, row, width)), of(1), of(2), style, width),
                      at[0], row)
                : dot(exact_rope(exact(of(0)), of(1), of(2), style, width), weights, row);
      }
      return sum;
    });
  });
}

// Positions repeat, and some rows of the tables go unused.
TEST_P(Backward, OfRopeByPositionIsItsSlope) {
  for_each_seed(40, [](Random& random) {
    const DType type = kFloats[random.between(0, 2)];
    const int64_t width = 2 * random.between(0, 9);
    const int64_t tokens = random.between(0, 4);
    const Array x = random_array(type, {tokens, 3, width}, random);
    const auto table = [&] {
      return random_array(random.pick({type, DType::fp32}), {4, width}, random);
    };
    const std::vector inputs = {x, table(), table()};
    const Dims shape = random.pick({Dims{tokens}, Dims{tokens, 3}, Dims{1, 3}});
    const int64_t per_token = shape.rank() == 1 ? 1 : 3;
    std::vector<int64_t> positions(shape[0] * per_token);
    for (int64_t& position : positions) position = random.between(0, 3);
    const Array index = indices(positions);
    const Array grad = random_array(type, x.shape, random);
    const RopeStyle style = kStyles[random.between(0, 2)];
    std::vector<Array> found(3);
    std::ranges::transform(inputs, found.begin(),
                           [&](const Array& each) { return maybe_gradient_of(each, random); });
    const bool inverse = random.one_in(2);
    run_backward<RopeArgs>(
        {x, inputs[1], inputs[2], style, {}, inverse, Tensor(index.data, index.dtype, shape)},
        {.x = found[0], .cos = found[1], .sin = found[2], .out = grad}, context());
    expect_slopes(inputs, found, [&, weights = values_of(grad)](const auto& at) {
      double sum = 0;
      for (int64_t row = 0; row < 3 * tokens; ++row) {
        const int64_t position = positions[row / 3 % shape[0] * per_token + row % per_token];
        const ExactRow turned = exact_rope(exact(part_of(inverse ? weights : at[0], row, width)),
                                           part_of(at[1], position, width),
                                           part_of(at[2], position, width), style, width);
        sum += dot(turned, inverse ? at[0] : weights, row);
      }
      return sum;
    });
  });
}

TEST(BackwardChecks, AreTheForwardOnesAndTheGradientsShapes) {
  const Array x(DType::fp32, {2, 4});
  const Array row(DType::fp32, {4});
  const auto refused = [](ErrorKind kind, const RmsNormArgs& args, const RmsNormArgs& grad) {
    return refusal(kind, [&] { backward(args, grad); });
  };
  EXPECT_EQ(refused(ErrorKind::value, {x, x}, {.out = x}),
            "[rms_norm_backward] gamma: expected shape [4], got [2, 4]");
  EXPECT_EQ(refused(ErrorKind::value, {x, row}, {.out = row}),
            "[rms_norm_backward] grad: expected shape [2, 4], got [4]");
  EXPECT_EQ(refusal(ErrorKind::value, [] { backward(AttentionArgs{}, {}); }),
            "[attention] has no backward pass");
}

}  // namespace
}  // namespace latentops::test
