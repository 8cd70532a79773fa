// A PackedWeight as an operator's argument: its declaration, its checks and its addresses.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>

#include "latentops/check.h"
#include "latentops/schema.h"
#include "weights/formats.h"

namespace latentops::weights {

// The largest vocabularies have 2^18 rows, and the widest layers 2^16 columns.
inline constexpr int64_t kMostRows = 1 << 24;
inline constexpr int64_t kMostColumns = 1 << 20;
inline constexpr int64_t kMostExperts = 1 << 16;

inline constexpr auto kFormatChoices = [] {
  std::array<Choice, kFormats.size()> choices;
  for (size_t i = 0; i < choices.size(); ++i)
    choices[i] = {kFormats[i].name, static_cast<int32_t>(i)};
  return choices;
}();
inline constexpr std::array<Choice, 3> kActivationChoices = {
    {{"auto", 0}, {"exact", 1}, {"int8", 2}}};

// Four arguments: <name>, <name>_format, <name>_rows and <name>_columns.
template <class Args>
void declare_weight(Schema<Args>& schema, std::string_view name, const PackedWeight& weight) {
  schema.input(name, weight.data, {DType::uint8});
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
// Throws Error unless x's last axis is as long as the rows of the weight of that name.
void check_width(const Tensor& x, std::string_view name, const PackedWeight& weight);

inline bool rounds_to_int8(Activations activations, const Format& format) {
  return activations == Activations::int8 ||
         (activations == Activations::automatic && format.has_codes());
}

// The sizes and addresses of a weight that has been checked.
struct Matrices {
  explicit Matrices(const PackedWeight& weight)
      : format(format_of(weight.format)),
        layout(format, weight.columns),
        experts(weight.data.shape[0]),
        rows(weight.rows),
        columns(weight.columns),
        data_(weight.data) {}

  std::byte* panel(int64_t expert, int64_t number) const {
    return static_cast<std::byte*>(data_.data) + expert * data_.strides[0] +
           number * data_.strides[1];
  }
  // What so many rows of one matrix take.
  int64_t bytes(int64_t count) const { return ceil_div(count, kPanelRows) * layout.bytes(); }

  const Format& format;
  PanelLayout layout;
  int64_t experts;
  int64_t rows;
  int64_t columns;

 private:
  const Tensor& data_;
};

// The rows of x: the product of all its axes but the last, even where that one is empty.
inline int64_t tokens_of(const Tensor& x) {
  int64_t count = 1;
  for (int axis = 0; axis < x.rank() - 1; ++axis) count *= x.shape[axis];
  return count;
}

}  // namespace latentops::weights
