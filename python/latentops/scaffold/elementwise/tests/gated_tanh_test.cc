#include "../src/gated_tanh.h"

#include <gtest/gtest.h>
#include <latentops/ops.h>

#include <array>
#include <cmath>

namespace {

using gated_tanh_op::Args;
using latentops::Tensor;
using Values = std::array<float, 2>;

class Plugin : public testing::Test {
 protected:
  static void SetUpTestSuite() { latentops::load_plugin(PLUGIN, /*replace=*/true); }
  static Tensor view(Values& values) { return {values.data(), latentops::DType::fp32, {2}}; }

  Values gate_ = {0, std::log(4.0F)};  // tanh(ln 2) is 0.6.
  Values up_ = {1, 10};
  Values y_{};
};

TEST_F(Plugin, GivesValuesAndGradients) {
  const Args args{.gate = view(gate_), .up = view(up_), .alpha = 0.5, .y = view(y_)};
  latentops::forward(args);
  EXPECT_EQ(y_[0], 0);
  EXPECT_FLOAT_EQ(y_[1], 6);

  Values for_y = {1, 1};
  Values for_gate{};
  latentops::backward(args, {.gate = view(for_gate), .y = view(for_y)});
  EXPECT_FLOAT_EQ(for_gate[0], 0.5);
  EXPECT_FLOAT_EQ(for_gate[1], 3.2);
}

TEST_F(Plugin, RefusesAnAlphaThatIsNotFinite) {
  const Args args{.gate = view(gate_), .up = view(up_), .alpha = INFINITY, .y = view(y_)};
  EXPECT_THROW(latentops::forward(args), latentops::Error);
}

}  // namespace
