#include "weights/reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace latentops::weights {
namespace {

template <class T>
float entry_of(const std::byte* array, int64_t number) {
  T value;
  std::memcpy(&value, array + number * sizeof(T), sizeof value);
  return to_float(value);
}

int code_at(const Format& format, const std::byte* block, int64_t row, int64_t column) {
  const int64_t word = column / 4;
  const auto line = [&](int64_t number) {
    return static_cast<int>(block[number * kWordLineBytes + row * 4 + column % 4]);
  };
  if (format.code_bits == 8) return line(word);
  const int nibble = line(word % 4) >> word / 4 * 4 & 15;
  if (format.code_bits == 5) return nibble | (line(4) >> word & 1) << 4;
  if (format.code_bits == 6) return nibble | (line(4 + word / 4) >> word % 4 * 2 & 3) << 4;
  return format.coding().is_e2m1 ? kE2m1Codes.at(nibble) : nibble;
}

// Each 32 values become whole multiples of a 127th of their largest magnitude.
void round_like_int8(Row& x) {
  for (size_t first = 0; first < x.size(); first += kBlockColumns) {
    const auto block =
        std::span(x).subspan(first, std::min<size_t>(kBlockColumns, x.size() - first));
    float largest = 0;
    for (const double value : block)
      largest = std::max(largest, std::abs(static_cast<float>(value)));
    if (largest == 0) continue;
    for (double& value : block)
      value = std::nearbyint(static_cast<float>(value) * (127 / largest)) * double{largest / 127};
  }
}

}  // namespace

float value_at(const Matrices& matrices, int64_t expert, int64_t row, int64_t column) {
  const Format& format = matrices.format;
  const std::byte* const panel = matrices.panel(expert, row / kPanelRows);
  if (format.is_plain) {
    const PlainRows& plain = matrices.layout.plain;
    const std::byte* const value = plain.row(panel, row % kPanelRows) + column * plain.column_pitch;
    return visit_float(format.floats, [&]<class T>(T) { return entry_of<T>(value, 0); });
  }
  const std::byte* const header = panel + matrices.layout.header(column / kBlockColumns);
  const std::byte* const block = panel + matrices.layout.block(column / kBlockColumns);
  row %= kPanelRows;
  column %= kBlockColumns;
  switch (format.floats) {
    case DType::fp32: return entry_of<float>(block, column * kPanelRows + row);
    case DType::fp16: return entry_of<Fp16>(block, column * kPanelRows + row);
    case DType::bf16:
      return entry_of<Bf16>(block, (column / 2 * kPanelRows + row) * 2 + column % 2);
    case DType::fp8_e4m3fn:
      return entry_of<Fp8E4M3>(
                 block, (column / 4 * kPanelRows + row) * 4 + column % 2 * 2 + column % 4 / 2) *
             entry_of<float>(header, 0);
    default: break;
  }
  const auto code = static_cast<float>(code_at(format, block, row, column) - format.code_offset);
  const std::byte* const scales = block + format.value_bytes();
  switch (format.scales) {
    case Scales::fp16: return code * entry_of<Fp16>(scales, row);
    case Scales::bf16: return code * entry_of<Bf16>(scales, row);
    case Scales::e8m0: return code * std::ldexp(1.0F, static_cast<int>(scales[row]) - 128);
    case Scales::with_minima:
      return entry_of<Fp16>(header, row) * entry_of<uint8_t>(scales, row) * code -
             entry_of<Fp16>(header, kPanelRows + row) * entry_of<uint8_t>(scales, kPanelRows + row);
    case Scales::per_16_columns:
      return entry_of<Fp16>(header, row) *
             entry_of<int8_t>(scales, column / 16 * kPanelRows + row) * code;
    default: return code * entry_of<float>(scales, row);
  }
}

Row product(const Matrices& matrices, int64_t expert, int64_t first_row, int64_t rows, Row x,
            Activations activations) {
  if (rounds_to_int8(activations, matrices.format)) round_like_int8(x);
  Row result(rows);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < matrices.columns; ++column)
      result[row] += x[column] * value_at(matrices, expert, first_row + row, column);
  }
  return result;
}

}  // namespace latentops::weights
