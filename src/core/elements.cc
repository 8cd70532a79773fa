#include "core/elements.h"

#include "core/walk.h"
#include "latentops/numbers.h"

namespace latentops {
namespace {

template <class T>
T& element(const Tensor& tensor, int64_t position) {
  int64_t offset = 0;
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    offset += position % tensor.shape[axis] * tensor.strides[axis];
    position /= tensor.shape[axis];
  }
  return static_cast<T*>(tensor.data)[offset];
}

}  // namespace

double read_value(const Tensor& tensor, int64_t position) {
  if (tensor.dtype == DType::fp64) return element<double>(tensor, position);
  return visit_stored(tensor.dtype,
                      [&]<class T>(T) { return to_float(element<T>(tensor, position)); });
}

int64_t read_index(const Tensor& tensor, int64_t position) {
  return tensor.dtype == DType::int32 ? element<int32_t>(tensor, position)
                                      : element<int64_t>(tensor, position);
}

void write_value(const Tensor& tensor, int64_t position, double value) {
  if (tensor.dtype == DType::fp64) {
    element<double>(tensor, position) = value;
    return;
  }
  visit_stored(tensor.dtype, [&]<class T>(T) {
    element<T>(tensor, position) = from_float<T>(static_cast<float>(value));
  });
}

int64_t row_count(const Tensor& tensor) {
  return tensor.elements() == 0 ? 0 : tensor.elements() / tensor.shape[-1];
}

Row read_row(const Tensor& tensor, int64_t row) {
  const int64_t width = tensor.shape[-1];
  Row values(width);
  for (int64_t d = 0; d < width; ++d) values[d] = read_value(tensor, row * width + d);
  return values;
}

void write_row(const Tensor& tensor, int64_t row, const Row& values) {
  const int64_t width = tensor.shape[-1];
  for (int64_t d = 0; d < width; ++d) write_value(tensor, row * width + d, values[d]);
}

Tensor broadcast_rows(const Tensor& tensor, const Tensor& like) {
  Tensor view(tensor.data, tensor.dtype, like.shape);
  view.shape[-1] = tensor.shape[-1];
  for (int axis = -view.rank(); axis < 0; ++axis) {
    view.strides[axis] = byte_stride(tensor, axis) / size_of(tensor.dtype);
  }
  return view;
}

}  // namespace latentops
