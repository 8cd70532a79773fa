// A PackedWeight as an operator's argument: its declaration, its checks and its addresses.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string_view>

#include "latentops/check.h"
#include "latentops/loops.h"
#include "latentops/schema.h"
#include "weights/formats.h"

namespace latentops::weights {

// The largest vocabularies have 2^18 rows, and the widest layers 2^16 columns.
inline constexpr int64_t kMostRows = 1 << 24;
inline constexpr int64_t kMostColumns = 1 << 20;
inline constexpr int64_t kMostExperts = 1 << 16;

inline constexpr auto kFormatChoices = [] {
  std::array<Choice, kFormats.size() + 1> choices;
  for (size_t i = 0; i < kFormats.size(); ++i)
    choices[i] = {kFormats[i].name, static_cast<int32_t>(i)};
  choices.back() = {"plain", static_cast<int32_t>(WeightFormat::plain)};
  return choices;
}();
inline constexpr std::array<Choice, 3> kActivationChoices = {
    {{"auto", 0}, {"exact", 1}, {"int8", 2}}};

// Four arguments: <name>, <name>_format, <name>_rows and <name>_columns.
template <class Args>
void declare_weight(Schema<Args>& schema, std::string_view name, const PackedWeight& weight,
                    bool is_optional = false) {
  const TypeList types = {DType::uint8, DType::fp16, DType::bf16, DType::fp32};
  is_optional ? schema.optional_input(name, weight.data, types)
              : schema.input(name, weight.data, types);
  schema.option(text(name, "_format"), weight.format, kFormatChoices);
  schema.option(text(name, "_rows"), weight.rows);
  schema.option(text(name, "_columns"), weight.columns);
}

// The shape of a PackedWeight's data. Throws Error unless the format can hold these sizes.
Dims packed_shape(std::string_view name, const Format& format, int64_t experts, int64_t rows,
                  int64_t columns);

// Throws Error unless the data fits the format and the sizes.
void check_weight(std::string_view name, const PackedWeight& weight);
// The same, for one that must be a single matrix.
void check_matrix(std::string_view name, const PackedWeight& weight);
// As check_matrix, but a plain one may also be column-major.
void check_matrix_in_either_order(std::string_view name, const PackedWeight& weight);
// As check_weight, for one that has a matrix, or an equal share of one's rows, for each of x's
// heads.
void check_head_weights(std::string_view name, const PackedWeight& weight, int64_t heads);
// Throws Error unless a weight that has been checked is `sizes`: [matrices, rows, columns].
void check_sizes(std::string_view name, const PackedWeight& weight, const Dims& sizes);
// Throws Error unless x's last axis is as long as the rows of the weight of that name.
void check_width(const Tensor& x, std::string_view name, const PackedWeight& weight);

inline bool rounds_to_int8(Activations activations, const Format& format) {
  return activations == Activations::int8 ||
         (activations == Activations::automatic && format.has_codes());
}

inline int64_t matrix_count(const PackedWeight& weight) {
  return weight.data.rank() == 2 ? 1 : weight.data.shape[0];
}

inline const Format& format_of(const PackedWeight& weight) {
  if (weight.format != WeightFormat::plain) return format_of(weight.format);
  const bool is_column_major = weight.columns > 1 && weight.data.strides[-1] != 1;
  return *std::ranges::find_if(kPlainFormats, [&](const Format& each) {
    return each.floats == weight.data.dtype && each.is_column_major == is_column_major;
  });
}

// The sizes and addresses of a weight that has been checked.
struct Matrices {
  explicit Matrices(const PackedWeight& weight)
      : format(format_of(weight)),
        layout(format, weight.columns),
        experts(matrix_count(weight)),
        rows(weight.rows),
        columns(weight.columns),
        data_(static_cast<std::byte*>(weight.data.data)),
        matrix_pitch_(experts > 1 ? byte_stride(weight.data, 0) : 0),
        panel_pitch_(byte_stride(weight.data, -2)) {
    if (!format.is_plain || data_ == nullptr || weight.data.elements() == 0) return;
    const int64_t pitch = rows > 1 ? panel_pitch_ : 0;
    layout.plain = {pitch, columns > 1 ? byte_stride(weight.data, -1) : 0, columns,
                    data_ + (experts - 1) * matrix_pitch_ + (rows - 1) * pitch};
    panel_pitch_ = pitch * kPanelRows;
  }

  std::byte* panel(int64_t expert, int64_t number) const {
    return data_ + expert * matrix_pitch_ + number * panel_pitch_;
  }
  // What so many rows of one matrix take.
  int64_t bytes(int64_t count) const { return ceil_div(count, kPanelRows) * layout.bytes(); }

  const Format& format;
  PanelLayout layout;
  int64_t experts;
  int64_t rows;
  int64_t columns;

 private:
  std::byte* data_;
  int64_t matrix_pitch_;
  int64_t panel_pitch_;
};

// What becomes of a product's sums: nonlinearity(sums + bias + residual). The tensors may be null.
struct Epilogue {
  const Tensor* bias = nullptr;
  const Tensor* residual = nullptr;
  Nonlinearity nonlinearity = Nonlinearity::none;
};

// Adds the product of so many tokens with so many of a weight's rows.
inline void add_cost(Cost& cost, const PackedWeight& weight, int64_t tokens, int64_t rows) {
  cost.operations += 2 * static_cast<double>(tokens) * static_cast<double>(rows * weight.columns);
  cost.bytes += static_cast<double>(Matrices(weight).bytes(rows));
}

// The rows of x: the product of all its axes but the last, even where that one is empty.
inline int64_t tokens_of(const Tensor& x) {
  int64_t count = 1;
  for (int axis = 0; axis < x.rank() - 1; ++axis) count *= x.shape[axis];
  return count;
}

}  // namespace latentops::weights
