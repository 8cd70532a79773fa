#include "../src/scaled_tanh.h"

#include <gtest/gtest.h>
#include <latentops/ops.h>

#include <array>

namespace {

using latentops::Tensor;
using scaled_tanh_op::Args;
using Values = std::array<double, 3>;

class Plugin : public testing::Test {
 protected:
  static void SetUpTestSuite() { latentops::load_plugin(PLUGIN, /*replace=*/true); }
  static Tensor view(Values& values) { return {values.data(), latentops::DType::fp64, {3}}; }

  // tanh(ln 2) is 0.6.
  Values x_ = {-2 * std::log(2), 0, 2 * std::log(2)};
  Values y_{};
};

TEST_F(Plugin, GivesValuesAndGradients) {
  const Args args{.x = view(x_), .alpha = 0.5, .y = view(y_)};
  latentops::forward(args);
  EXPECT_NEAR(y_[0], -0.6, 1e-15);
  EXPECT_EQ(y_[1], 0);

  Values for_y = {1, 1, 10};
  Values for_x{};
  latentops::backward(args, {.x = view(for_x), .y = view(for_y)});
  EXPECT_NEAR(for_x[1], 0.5, 1e-15);
  EXPECT_NEAR(for_x[2], 3.2, 1e-14);
}

TEST_F(Plugin, RefusesAnAlphaThatIsNotFinite) {
  EXPECT_THROW(latentops::forward(Args{.x = view(x_), .alpha = INFINITY, .y = view(y_)}),
               latentops::Error);
}

}  // namespace
