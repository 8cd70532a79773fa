// The functions that may follow a norm, or stand alone.
#pragma once

#include <cmath>
#include <numbers>

namespace latentops {

enum class Activation { none, gelu, gelu_tanh, silu };

// Each is x times a gate between 0 and 1. These are the definitions, in float64.
struct Gate {
  Gate(Activation activation, double x) {
    if (activation == Activation::none) return;
    if (activation == Activation::gelu) {
      value = std::erfc(-x / std::numbers::sqrt2) / 2;
      slope = std::exp(-x * x / 2) * std::numbers::inv_sqrtpi / std::numbers::sqrt2;
      return;
    }
    // (1 + tanh(u)) / 2 is the sigmoid of 2u.
    const bool is_silu = activation == Activation::silu;
    const double scale = is_silu ? 1 : 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    const double cubic = is_silu ? 0 : 0.044715 * x * x;
    value = 1 / (1 + std::exp(-scale * x * (1 + cubic)));
    slope = value == 0 || value == 1 ? 0 : value * (1 - value) * scale * (1 + 3 * cubic);
  }

  double value = 1;
  double slope = 0;
};

// At the infinities, these two give their limits.
inline double activated(Activation activation, double x) {
  const Gate gate(activation, x);
  return gate.value == 0 ? 0 : x * gate.value;
}

inline double slope_of(Activation activation, double x) {
  const Gate gate(activation, x);
  return gate.value + (gate.slope == 0 ? 0 : x * gate.slope);
}

// Calls visitor.template operator()<kActivation>().
template <class Visitor>
auto visit_activation(Activation activation, Visitor visitor) {
  switch (activation) {
    case Activation::gelu: return visitor.template operator()<Activation::gelu>();
    case Activation::gelu_tanh: return visitor.template operator()<Activation::gelu_tanh>();
    case Activation::silu: return visitor.template operator()<Activation::silu>();
    case Activation::none: break;
  }
  return visitor.template operator()<Activation::none>();
}

}  // namespace latentops
