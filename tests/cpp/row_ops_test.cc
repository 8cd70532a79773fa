#include <cmath>

#include "test_cache.h"

namespace latentops::test {
namespace {

Dims shape_of_rows(Random& random, int64_t width) {
  return random.pick({Dims{width}, Dims{random.between(0, 40), width},
                      Dims{2, 1, random.between(1, 9), width}, Dims{2, 1, 2, 1, 1, 3, 2, width}});
}

class RmsNorm : public OnBackend {
 protected:
  static void expect_right(const Array& x, const Array& gamma, double epsilon, const Array& out,
                           int threads = 1) {
    run(rms_norm, {x, gamma, epsilon, out}, context(threads));
    std::vector<int64_t> written;
    const std::vector<double> weights = gamma.row(0);
    for (int64_t row = 0; row * x.shape[-1] < x.elements(); ++row) {
      ASSERT_TRUE(row_is_close(out, row, exact_norm(x.row(row), weights, epsilon), written));
    }
    EXPECT_TRUE(out.only_wrote(written));
  }
};
LATENTOPS_ON_EACH_BACKEND(RmsNorm);

TEST_P(RmsNorm, MatchesFloat64) {
  for_each_seed(200, [](Random& random) {
    const DType type = kFloats[random.between(0, 2)];
    const int64_t width = random.one_in(2) ? random.between(0, 200) : random.pick({64, 512, 2112});
    const Array x = random_array(type, shape_of_rows(random, width), random);
    const Array gamma = random_array(random.pick({type, DType::fp32}), {width}, random);
    const Array out(type, x.shape, random.pick({Spacing::dense, Spacing::gaps}), random);
    set_streaming(random.pick({"always", "never"}));
    expect_right(x, gamma, random.pick({0.0, 1e-5, 3.0}), out);
  });
}

// Huge and tiny rows stand among ordinary ones, which share their groups.
TEST_P(RmsNorm, IsRightOverTheWholeRange) {
  for_each_seed(60, [](Random& random) {
    const DType type = kFloats[random.between(0, 2)];
    const int least = type == DType::fp16 ? -23 : type == DType::bf16 ? -124 : -147;
    const int most = type == DType::fp16 ? 15 : 127;
    const Array x(type, {13, random.pick({5, 64})});
    double size = 1;
    x.fill([&](int64_t i) {
      if (i % x.shape[1] == 0)
        size =
            random.one_in(2) ? 1 : std::ldexp(1.0, static_cast<int>(random.between(least, most)));
      return size * random.real(0.5, 1.9) * random.pick({-1, 1});
    });
    expect_right(x, Array(type, {x.shape[1]}).fill(1), random.pick({0.0, 1e-60}),
                 Array(type, x.shape));
  });
}

TEST_P(RmsNorm, TreatsZerosInfinityAndNanAsFloat64Does) {
  for (const DType type : kFloats) {
    for (const double epsilon : {0.0, 1e-300, 1e-5, 1e300}) {
      const Array x = Array(type, {12, 64}).fill([](int64_t i) { return i / 64 == 1 ? 0 : 1; });
      x.set(int64_t{5} * 64, INFINITY);
      x.set(int64_t{10} * 64, NAN);
      expect_right(x, Array(type, {64}).fill(1), epsilon, Array(type, x.shape));
    }
  }
}

// Equal values make the worst case for a running sum.
TEST_P(RmsNorm, KeepsItsAccuracyOnVeryWideRows) {
  const Array x = Array(DType::fp32, {1, 200'003}).fill(0.7);
  expect_right(x, Array(DType::fp32, {x.shape[1]}).fill(1), 0, Array(DType::fp32, x.shape));
}

TEST_P(RmsNorm, SplitsRowsAmongThreads) {
  Random random(3);
  const Array x = random_array(DType::fp32, {7, 43, 512}, random);
  expect_right(x, random_array(DType::fp32, {512}, random), 1e-5, Array(DType::fp32, x.shape), 3);
}

using Rope = OnBackend;
LATENTOPS_ON_EACH_BACKEND(Rope);

TEST_P(Rope, GivesTheWorkedExample) {
  const Array x =
      Array(DType::fp32, {4}).fill([](int64_t i) { return static_cast<double>(i + 1); });
  const Array out(DType::fp32, {4});
  const std::array<std::vector<double>, 3> expected = {
      {{-2, -4, 1, 3}, {-3, -4, 1, 2}, {-2, 1, -4, 3}}};
  for (size_t i = 0; i < kStyles.size(); ++i) {
    run(rope,
        {x, Array(DType::fp32, {4}).fill(0), Array(DType::fp32, {4}).fill(1), kStyles[i], out},
        context());
    EXPECT_EQ(out.row(0), expected[i]);
  }
}

// The row of `angles` that broadcasts to a row of `shape`.
std::vector<double> angles_for(const Array& angles, const Dims& shape, int64_t row) {
  int64_t index = 0;
  int64_t stride = 1;
  for (int axis = -2; axis >= -angles.rank(); row /= shape[axis], stride *= angles.shape[axis--]) {
    index += row % shape[axis] % angles.shape[axis] * stride;
  }
  return angles.row(index);
}

TEST_P(Rope, TheInverseUndoesARotation) {
  for_each_seed(40, [](Random& random) {
    const DType type = kFloats[random.between(0, 2)];
    const int64_t half = random.pick({1, 3, 16, 32, 35});
    const RopeStyle style = kStyles[random.between(0, 2)];
    const Array rotated = random_array(type, {3, 5, 2 * half}, random);
    const auto angles = [&](double (*function)(double)) {
      return Array(DType::fp32, {3, 1, 2 * half}).fill([&](int64_t i) {
        const int64_t pair = style == RopeStyle::pairs ? i / 2 : i / (2 * half) * half + i % half;
        return function(static_cast<double>(pair + 1));
      });
    };
    const Array cos = angles(std::cos);
    const Array sin = angles(std::sin);
    const Array out(type, rotated.shape, random.pick({Spacing::dense, Spacing::gaps}), random);
    run_in_exact_workspace(RopeArgs{rotated, cos, sin, style, out, true}, context());
    for (int64_t row = 0; row < 15; ++row) {
      const ExactRow again =
          exact_rope(exact(out.row(row)), cos.row(row / 5), sin.row(row / 5), style, 2 * half);
      for (int64_t d = 0; d < 2 * half; ++d)
        ASSERT_NEAR(again[d].value, rotated.row(row)[d],
                    type == DType::fp32 ? 1e-6 : step_at(type, 2));
    }
  });
}

TEST_P(Rope, MatchesFloat64) {
  for_each_seed(300, [](Random& random) {
    const DType type = kFloats[random.between(0, 2)];
    const int64_t width = random.one_in(2) ? 2 * random.between(0, 70) : random.pick({32, 64, 128});
    const Array x = random_array(type, shape_of_rows(random, width), random);
    const auto angles = [&] {
      Dims shape(std::span(x.shape.begin() + random.between(0, x.rank() - 1), x.shape.end()));
      for (int axis = 0; axis < shape.rank() - 1; ++axis)
        shape[axis] = random.one_in(3) ? 1 : shape[axis];
      return random_array(random.pick({type, DType::fp32}), shape, random);
    };
    const Array cos = angles();
    const Array sin = angles();
    const Array out(type, x.shape, random.pick({Spacing::dense, Spacing::gaps}), random);
    const RopeStyle style = kStyles[random.between(0, 2)];
    set_streaming(random.pick({"always", "never"}));
    run(rope, {x, cos, sin, style, out}, context());
    std::vector<int64_t> written;
    for (int64_t row = 0; row * width < x.elements(); ++row) {
      const ExactRow expected = exact_rope(exact(x.row(row)), angles_for(cos, x.shape, row),
                                           angles_for(sin, x.shape, row), style, width);
      ASSERT_TRUE(row_is_close(out, row, expected, written));
    }
    EXPECT_TRUE(out.only_wrote(written));
  });
}

TEST_P(Rope, TakesItsAnglesByPosition) {
  for_each_seed(120, [](Random& random) {
    const DType type = kFloats[random.between(0, 2)];
    const int64_t width = random.one_in(2) ? 2 * random.between(0, 40) : 64;
    const Array x = random_array(type, shape_of_rows(random, width), random);
    const int64_t table_rows = random.pick({1, 9});
    const auto table = [&] {
      return random_array(random.pick({type, DType::fp32}), {table_rows, width}, random);
    };
    const Array cos = table();
    const Array sin = table();
    Dims shape(std::span(x.shape.begin(), random.between(0, x.rank() - 1)));
    int64_t entries = 1;
    for (int axis = 0; axis < shape.rank(); entries *= shape[axis++])
      shape[axis] = random.one_in(4) ? 1 : shape[axis];
    std::vector<int64_t> positions(entries);
    for (int64_t& position : positions) position = random.between(0, table_rows - 1);
    const auto position_of = [&](int64_t row) {
      int64_t entry = 0;
      int64_t stride = 1;
      for (int axis = x.rank() - 2; axis >= 0; row /= x.shape[axis--]) {
        if (axis >= shape.rank()) continue;
        entry += row % x.shape[axis] % shape[axis] * stride;
        stride *= shape[axis];
      }
      return positions[entry];
    };
    const Array out(type, x.shape, random.pick({Spacing::dense, Spacing::gaps}), random);
    const RopeStyle style = kStyles[random.between(0, 2)];
    run_in_exact_workspace(
        RopeArgs{x, cos, sin, style, out, false, random_indices(shape, positions, random)},
        context());
    std::vector<int64_t> written;
    for (int64_t row = 0; row * width < x.elements(); ++row) {
      const ExactRow expected = exact_rope(exact(x.row(row)), cos.row(position_of(row)),
                                           sin.row(position_of(row)), style, width);
      ASSERT_TRUE(row_is_close(out, row, expected, written));
    }
    EXPECT_TRUE(out.only_wrote(written));
  });
}

TEST(RopeRefusals, NameABadPositionAndWriteNothing) {
  const Array x = Array(DType::fp32, {2, 3, 4}).fill(1);
  const Array table = Array(DType::fp32, {5, 4}).fill(1);
  const Array out(DType::fp32, x.shape);
  const auto refused = [&](ErrorKind kind, const Array& positions) {
    return refusal(kind, [&] {
      rope({.x = x, .cos = table, .sin = table, .out = out, .positions = positions});
    });
  };
  EXPECT_EQ(refused(ErrorKind::index, indices({0, 5})),
            "[rope] positions: expected one of the 5 rows of cos, got 5 at position 1");
  EXPECT_EQ(refused(ErrorKind::index, indices({-1, 0})),
            "[rope] positions: expected one of the 5 rows of cos, got -1 at position 0");
  EXPECT_TRUE(refused(ErrorKind::value, indices({0, 1, 2})).starts_with("[rope] positions: "));
  EXPECT_TRUE(out.only_wrote({}));
}

}  // namespace
}  // namespace latentops::test
