// The words of error messages, and the checks that many operators share.
#pragma once

#include <array>
#include <charconv>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "latentops/error.h"
#include "latentops/tensor.h"

namespace latentops {

inline std::string to_text(std::string_view words) { return std::string(words); }
inline std::string to_text(std::integral auto number) { return std::to_string(number); }
inline std::string to_text(DType type) { return std::string(name_of(type)); }
inline std::string to_text(double number) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr};
}
inline std::string to_text(const Device& device) {
  if (device.type == DeviceType::cpu && device.index == 0) return "cpu";
  return std::string(name_of(device.type)) + ':' + std::to_string(device.index);
}

template <class... Parts>
[[gnu::cold, gnu::noinline]] std::string joined_text(const Parts&... parts) {
  std::string joined;
  ((joined += to_text(parts)), ...);
  return joined;
}

// String literals become pointers, so that those of every length share one instantiation.
template <class... Parts>
std::string text(const Parts&... parts) {
  return joined_text<std::decay_t<const Parts>...>(parts...);
}

// A user's text in quotes, escaped and cut short so that a message stays one printable line.
inline std::string in_quotes(std::string_view words, size_t longest = 64) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string result = "\"";
  for (const char letter : words.substr(0, longest)) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < ' ' || code > '~' || letter == '"' || letter == '\\') {
      result += {'\\', 'x', kHex[code / 16], kHex[code % 16]};
    } else {
      result += letter;
    }
  }
  return result + (words.size() > longest ? "...\"" : "\"");
}

// "a, b or c".
template <class Range, class Name>
std::string one_of(const Range& items, Name name) {
  std::string joined;
  size_t left = std::size(items);
  for (const auto& item : items) {
    joined += to_text(name(item));
    if (--left > 0) joined += left == 1 ? " or " : ", ";
  }
  return joined;
}

// Refuses a value unless it `holds`, as in: require(alpha > 0, "alpha", "a positive number",
// alpha).
template <class Value>
void require(bool holds, std::string_view argument, std::string_view expected, const Value& got) {
  if (!holds) refuse(ErrorKind::value, argument, expected, text(got));
}

// `axes` spells the shape for the message, as in "[B, N, S, D]".
inline void check_rank(std::string_view name, const Tensor& tensor, int rank,
                       std::string_view axes) {
  if (tensor.rank() == rank) return;
  refuse(ErrorKind::value, name, text("shape ", axes), text(tensor.shape));
}

inline void check_shape(std::string_view name, const Tensor& tensor, const Dims& shape) {
  if (tensor.shape == shape) return;
  refuse(ErrorKind::value, name, text("shape ", shape), text(tensor.shape));
}

inline void check_type(std::string_view name, const Tensor& tensor, DType type) {
  if (tensor.dtype != type) refuse(ErrorKind::type, name, text(type), text(tensor.dtype));
}

// Weights and angles have the activations' type, or fp32.
inline void check_type_or_fp32(std::string_view name, const Tensor& tensor, DType type) {
  if (tensor.dtype == type || tensor.dtype == DType::fp32) return;
  refuse(ErrorKind::type, name, text(type, type == DType::fp32 ? "" : " or fp32"),
         text(tensor.dtype));
}

// The last axis must match; the others broadcast as in NumPy.
inline void check_broadcasts(std::string_view name, const Tensor& tensor, const Dims& shape) {
  bool fits = tensor.rank() >= 1 && tensor.rank() <= shape.rank() && tensor.shape[-1] == shape[-1];
  for (int axis = -2; fits && axis >= -tensor.rank(); --axis) {
    fits = tensor.shape[axis] == 1 || tensor.shape[axis] == shape[axis];
  }
  if (fits) return;
  refuse(ErrorKind::value, name, text("shape ", shape, " (or 1 on any axis but the last)"),
         text(tensor.shape));
}

inline void check_epsilon(double epsilon) {
  if (std::isfinite(epsilon) && epsilon >= 0) return;
  refuse(ErrorKind::value, "epsilon", "a finite number that is not negative", text(epsilon));
}

}  // namespace latentops
