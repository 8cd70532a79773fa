#include "core/check.h"

#include <array>
#include <charconv>
#include <cmath>

namespace latentops {

std::string to_text(double number) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr};
}

std::string to_text(DType type) { return std::string(name_of(type)); }

std::string to_text(const Device& device) {
  if (device.type == DeviceType::cpu && device.index == 0) return "cpu";
  return text(name_of(device.type), ":", device.index);
}

std::string to_text(const Dims& dims) {
  std::string joined;
  for (const int64_t size : dims) joined += text(joined.empty() ? "" : ", ", size);
  return "[" + joined + "]";
}

std::string quoted(std::string_view words) {
  constexpr size_t kLongest = 64;
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string result = "\"";
  for (const char letter : words.substr(0, kLongest)) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < ' ' || code > '~' || letter == '"' || letter == '\\') {
      result += {'\\', 'x', kHex[code / 16], kHex[code % 16]};
    } else {
      result += letter;
    }
  }
  return result + (words.size() > kLongest ? "...\"" : "\"");
}

void refuse(ErrorKind kind, std::string_view argument, std::string_view expected,
            std::string_view got) {
  throw Error(kind, text(argument, ": expected ", expected, ", got ", got));
}

void check_rank(std::string_view name, const Tensor& tensor, int rank, std::string_view axes) {
  if (tensor.rank() == rank) return;
  refuse(ErrorKind::value, name, text("shape ", axes), text(tensor.shape));
}

void check_shape(std::string_view name, const Tensor& tensor, const Dims& shape) {
  if (tensor.shape == shape) return;
  refuse(ErrorKind::value, name, text("shape ", shape), text(tensor.shape));
}

void check_type(std::string_view name, const Tensor& tensor, DType type) {
  if (tensor.dtype != type) refuse(ErrorKind::type, name, text(type), text(tensor.dtype));
}

void check_type_or_fp32(std::string_view name, const Tensor& tensor, DType type) {
  if (tensor.dtype == type || tensor.dtype == DType::fp32) return;
  refuse(ErrorKind::type, name, text(type, type == DType::fp32 ? "" : " or fp32"),
         text(tensor.dtype));
}

void check_broadcasts(std::string_view name, const Tensor& tensor, const Dims& shape) {
  bool fits = tensor.rank() >= 1 && tensor.rank() <= shape.rank() && tensor.shape[-1] == shape[-1];
  for (int axis = -2; fits && axis >= -tensor.rank(); --axis) {
    fits = tensor.shape[axis] == 1 || tensor.shape[axis] == shape[axis];
  }
  if (fits) return;
  refuse(ErrorKind::value, name, text("shape ", shape, " (or 1 on any axis but the last)"),
         text(tensor.shape));
}

void check_epsilon(double epsilon) {
  if (std::isfinite(epsilon) && epsilon >= 0) return;
  refuse(ErrorKind::value, "epsilon", "a finite number that is not negative", text(epsilon));
}

}  // namespace latentops
