#include <cmath>

#include "support.h"

namespace latentops::test {
namespace {

double exact_sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

using Sigmoid = OnBackend;
LATENTOPS_ON_EACH_BACKEND(Sigmoid);

TEST_P(Sigmoid, IsWithinThreeUnitsInTheLastPlaceOfFp32) {
  for_each_seed(20, [](Random& random) {
    const Array x = Array(DType::fp32, {4099}).fill([&](int64_t i) {
      return i % 2 == 0 ? random.real(-110, 20)
                        : std::ldexp(random.real(-1, 1), static_cast<int>(random.between(-28, 3)));
    });
    const Array y(DType::fp32, x.shape);
    run(sigmoid, {x, y}, context());
    for (int64_t i = 0; i < x.elements(); ++i) {
      const double exact = exact_sigmoid(x.get(i));
      ASSERT_NEAR(y.get(i), exact, 3 * step_at(DType::fp32, exact)) << x.get(i);
    }
  });
}

TEST_P(Sigmoid, IsRightAtTheEnds) {
  const std::array<float, 6> ends = {-INFINITY, -100, 0, 100, INFINITY, NAN};
  for (const DType type : kFloats) {
    const Array y(type, {6});
    run(sigmoid, {Array(type, {6}).fill([&](int64_t i) { return ends.at(i); }), y}, context());
    const double tiny = type == DType::fp32 ? 27 * 0x1p-149 : 0;
    EXPECT_EQ((std::array{y.get(0), y.get(1), y.get(2), y.get(3), y.get(4)}),
              (std::array{0.0, tiny, 0.5, 1.0, 1.0}));
    EXPECT_TRUE(std::isnan(y.get(5)));
  }
}

TEST_P(Sigmoid, AndItsGradientTakeAnyStrides) {
  for_each_seed(60, [](Random& random) {
    const DType type = kFloats[random.between(0, 2)];
    const Dims shape = random.pick(
        {Dims{random.between(0, 70)}, Dims{3, 1, random.between(1, 1500)}, Dims{2, 9, 1}});
    const auto blank = [&] {
      return Array(type, shape, random.pick({Spacing::dense, Spacing::gaps}), random);
    };
    const Array x = random_array(type, shape, random, -8, 8);
    const Array grad = random_array(type, shape, random);
    const Array y = blank();
    const Array for_x = blank();
    Context threaded = context(3);
    threaded.tiles[0] = 1 << 12;
    set_streaming(random.pick({"always", "never"}));
    run(sigmoid, {x, y}, threaded);
    run_backward<SigmoidArgs>({.y = y}, {for_x, grad}, threaded);
    std::vector<int64_t> written;
    for (int64_t i = 0; i < x.elements(); written.push_back(i++)) {
      const double value = exact_sigmoid(x.get(i));
      const double slope = grad.get(i) * y.get(i) * (1 - y.get(i));
      ASSERT_TRUE(is_close(y, i, {value, value}));
      ASSERT_TRUE(is_close(for_x, i, {slope, std::abs(slope)}));
    }
    EXPECT_TRUE(y.only_wrote(written));
    EXPECT_TRUE(for_x.only_wrote(written));
  });
}

}  // namespace
}  // namespace latentops::test
