#include "../src/scaled_softmax.h"

#include <gtest/gtest.h>
#include <latentops/ops.h>

#include <array>
#include <cmath>

namespace {

using latentops::Tensor;
using scaled_softmax_op::Args;
using Values = std::array<float, 2>;

class Plugin : public testing::Test {
 protected:
  static void SetUpTestSuite() { latentops::load_plugin(PLUGIN, /*replace=*/true); }
  static Tensor view(Values& values) { return {values.data(), latentops::DType::fp32, {2}}; }

  Values x_ = {0, std::log(9.0F)};
  Values y_{};
};

TEST_F(Plugin, GivesValuesAndGradients) {
  const Args args{.x = view(x_), .alpha = 0.5, .y = view(y_)};
  latentops::forward(args);
  EXPECT_FLOAT_EQ(y_[0], 0.25);
  EXPECT_FLOAT_EQ(y_[1], 0.75);

  Values for_y = {32, 0};
  Values for_x{};
  latentops::backward(args, {.x = view(for_x), .y = view(for_y)});
  EXPECT_FLOAT_EQ(for_x[0], 3);
  EXPECT_FLOAT_EQ(for_x[1], -3);
}

TEST_F(Plugin, RefusesAnAlphaThatIsNotFinite) {
  const Args args{.x = view(x_), .alpha = INFINITY, .y = view(y_)};
  EXPECT_THROW(latentops::forward(args), latentops::Error);
}

}  // namespace
