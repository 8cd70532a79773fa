// One element at a time, in float64: what the reference kernels are written in.
#pragma once

#include <cstdint>
#include <vector>

#include "latentops/tensor.h"

namespace latentops {

using Row = std::vector<double>;

// Positions count elements in row-major order, whatever the strides are.
double read_value(const Tensor& tensor, int64_t position);
int64_t read_index(const Tensor& tensor, int64_t position);
// But for fp64, it rounds to fp32 and then to the tensor's type.
void write_value(const Tensor& tensor, int64_t position, double value);

// The number of rows: the product of all axes but the last. 0 for an empty tensor.
int64_t row_count(const Tensor& tensor);
Row read_row(const Tensor& tensor, int64_t row);
void write_row(const Tensor& tensor, int64_t row, const Row& values);

// A view whose outer axes are repeated to those of `like`.
Tensor broadcast_rows(const Tensor& tensor, const Tensor& like);

}  // namespace latentops
