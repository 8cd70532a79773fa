// The tensors of map_values and map_rows, and their checks. It is the same code on every target.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string_view>

#include "latentops/check.h"
#include "latentops/loops.h"

namespace latentops::detail {

// What a loop hands to its function: each value, or each row along the last axis.
enum class Over { values, rows };

[[noreturn, gnu::cold, gnu::noinline]] inline void refuse_operand(ErrorKind kind,
                                                                  std::string_view role,
                                                                  size_t number,
                                                                  std::string_view expected,
                                                                  std::string_view got) {
  refuse(kind, text(role, " ", number, " of a loop"), expected, got);
}

inline void check_operand_type(std::string_view role, size_t number, DType type) {
  if (type != DType::fp32 && type != DType::bf16 && type != DType::fp16)
    refuse_operand(ErrorKind::type, role, number, "fp16, bf16 or fp32", name_of(type));
}

inline int64_t width_of(const Tensor& tensor) { return tensor.rank() == 0 ? 1 : tensor.shape[-1]; }

// The shape that a loop runs over, as a view of no memory: that of the first output. If that has
// one value for each row, the rows are as wide as the first input's.
inline Tensor extent_of(Over over, std::span<const Tensor> outputs,
                        std::span<const Tensor> inputs) {
  const auto first = std::ranges::find_if(outputs, [](const Tensor& each) { return bool{each}; });
  if (first == outputs.end()) return {nullptr, DType::fp32, {0, 1}};
  Tensor extent(nullptr, DType::fp32, first->shape, first->shape);
  for (int axis = 0; axis < extent.rank(); ++axis) extent.strides[axis] = 0;
  if (over == Over::values) return extent;
  if (extent.rank() == 0) {
    refuse_operand(ErrorKind::value, "output", first - outputs.begin(), "a rank of at least 1",
                   "shape []");
  }
  if (extent.shape[-1] == 1) extent.shape[-1] = width_of(inputs.front());
  return extent;
}

// Returns the loop's extent, which has no rows if every output is absent. Throws Error unless the
// outputs that are present have its shape, and the inputs broadcast to it.
inline Tensor checked_extent(Over over, std::span<const Tensor> outputs,
                             std::span<const Tensor> inputs) {
  const Tensor extent = extent_of(over, outputs, inputs);
  Dims one_for_each_row = extent.shape;
  if (over == Over::rows) one_for_each_row[-1] = 1;
  if (std::ranges::none_of(outputs, [](const Tensor& each) { return bool{each}; })) return extent;
  for (size_t i = 0; i < inputs.size(); ++i) check_operand_type("input", i, inputs[i].dtype);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i]) continue;
    check_operand_type("output", i, outputs[i].dtype);
    if (outputs[i].shape == extent.shape || outputs[i].shape == one_for_each_row) continue;
    const std::string other = over == Over::rows ? text(" or ", one_for_each_row) : "";
    refuse_operand(ErrorKind::value, "output", i, text("shape ", extent.shape, other),
                   text(outputs[i].shape));
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (broadcasts_to(inputs[i].shape, extent.shape)) continue;
    refuse_operand(ErrorKind::value, "input", i, text("a shape that broadcasts to ", extent.shape),
                   text(inputs[i].shape));
  }
  return extent;
}

// How many values or rows there are. Rows of no width count, since each may have a sum to store.
inline int64_t items_of(Over over, Tensor extent) {
  if (over == Over::rows) extent.shape[-1] = 1;
  return extent.elements();
}

// The extent, then the outputs, then the inputs, as RowWalk and cuda::Elements take them.
template <size_t kOutputs, size_t kInputs>
auto in_order(const Tensor& extent, const Tensor (&outputs)[kOutputs],
              const Tensor (&inputs)[kInputs]) {
  std::array<const Tensor*, 1 + kOutputs + kInputs> all{&extent};
  for (size_t i = 0; i < kOutputs; ++i) all[1 + i] = &outputs[i];
  for (size_t i = 0; i < kInputs; ++i) all[1 + kOutputs + i] = &inputs[i];
  return all;
}

}  // namespace latentops::detail
