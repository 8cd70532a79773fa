#include "cache/layout.h"

#include "core/walk.h"

namespace latentops {

CacheLayout CacheLayout::nd(const Tensor& cache) {
  return {.data = static_cast<std::byte*>(cache.data),
          .pages = cache.shape[0],
          .page_size = cache.shape[1],
          .page_stride = byte_stride(cache, -4),
          .row_stride = byte_stride(cache, -3),
          .head_stride = byte_stride(cache, -2)};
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

}  // namespace latentops
