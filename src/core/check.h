// The words of error messages, and the checks that many operators share.
#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "latentops/error.h"
#include "latentops/tensor.h"

namespace latentops {

inline std::string to_text(std::string_view words) { return std::string(words); }
inline std::string to_text(std::integral auto number) { return std::to_string(number); }
std::string to_text(double number);
std::string to_text(DType type);
std::string to_text(const Device& device);
std::string to_text(const Dims& dims);

template <class... Parts>
[[gnu::cold, gnu::noinline]] std::string text(const Parts&... parts) {
  std::string joined;
  ((joined += to_text(parts)), ...);
  return joined;
}

// A user's text in quotes, escaped and cut short so that a message stays one printable line.
std::string quoted(std::string_view words);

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

// Throws "argument: expected X, got Y". The operator's name is put in front on the way out.
[[noreturn]] void refuse(ErrorKind kind, std::string_view argument, std::string_view expected,
                         std::string_view got);

// `axes` spells the shape for the message, as in "[B, N, S, D]".
void check_rank(std::string_view name, const Tensor& tensor, int rank, std::string_view axes);
void check_shape(std::string_view name, const Tensor& tensor, const Dims& shape);
void check_type(std::string_view name, const Tensor& tensor, DType type);
// Weights and angles have the activations' type, or fp32.
void check_type_or_fp32(std::string_view name, const Tensor& tensor, DType type);
// The last axis must match; the others broadcast as in NumPy.
void check_broadcasts(std::string_view name, const Tensor& tensor, const Dims& shape);
void check_epsilon(double epsilon);

}  // namespace latentops
