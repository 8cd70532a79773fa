#include "rows/layout.h"

#include <algorithm>

#include "core/elements.h"
#include "core/walk.h"

namespace latentops {

CacheLayout CacheLayout::nd(const Tensor& cache) {
  CacheLayout layout{.data = static_cast<std::byte*>(cache.data),
                     .pages = cache.rank() == 4 ? cache.shape[0] : 1,
                     .page_size = cache.shape[-3],
                     .page_stride = byte_stride(cache, -4),
                     .row_stride = byte_stride(cache, -3),
                     .head_stride = byte_stride(cache, -2)};
  if (cache.shape[-1] > 1 && cache.strides[-1] != 1 && cache.elements() > 0) {
    layout.chunk_stride = byte_stride(cache, -1);
    layout.chunk_bytes = size_of(cache.dtype);
  }
  return layout;
}

CacheLayout CacheLayout::nz(const Tensor& cache) {
  CacheLayout layout = nd(cache);
  layout.row_stride = kNzChunkBytes;
  layout.chunk_stride = layout.page_size * kNzChunkBytes;
  layout.head_stride = layout.page_size * cache.shape[3] * size_of(cache.dtype);
  return layout;
}

CacheLayout CacheLayout::heads_first(const Tensor& cache) {
  CacheLayout layout = nd(cache);
  layout.page_size = cache.shape[2];
  std::swap(layout.row_stride, layout.head_stride);
  return layout;
}

RowSource RowSource::of(const Tensor& tensor) {
  if (!tensor) return {};
  return {.layout = CacheLayout::nd(tensor), .type = tensor.dtype, .width = tensor.shape[-1]};
}

bool share_a_format(const RowSource& a, const RowSource& b) {
  return a.width > 0 && a.type == b.type && a.groups.width == b.groups.width &&
         a.groups.type == b.groups.type && a.bf16_tail == b.bf16_tail &&
         a.scale_divides == b.scale_divides;
}

bool encode_alike(const RowSource& a, const RowSource& b) {
  const auto agree = [&](const Tensor* first, const Tensor* second) {
    const auto size = [](const Tensor* table) { return table != nullptr ? table->elements() : 1; };
    const auto value = [&](const Tensor* table, int64_t d) {
      return table != nullptr ? read_value(*table, d % size(table)) : 0;
    };
    for (int64_t d = 0; d < std::max(size(first), size(second)); ++d) {
      if (value(first, d) != value(second, d)) return false;
    }
    return true;
  };
  return share_a_format(a, b) && agree(a.scale, b.scale) && agree(a.offset, b.offset);
}

Tensor with_axis(const Tensor& tensor, int position) {
  if (!tensor) return tensor;
  const auto widened = [&](const Dims& dims, int64_t added) {
    std::array<int64_t, kMaxRank + 1> values{};
    for (int axis = 0; axis < dims.rank(); ++axis)
      values.at(axis + (axis >= position)) = dims[axis];
    values.at(position) = added;
    return Dims(std::span(values).first(dims.rank() + 1));
  };
  Tensor view = tensor;
  view.shape = widened(tensor.shape, 1);
  view.strides = widened(tensor.strides, 0);
  return view;
}

}  // namespace latentops
