#include "cache/checks.h"

#include <algorithm>

#include "core/walk.h"
#include "latentops/check.h"
#include "latentops/numbers.h"
#include "rows/layout.h"

namespace latentops {

void check_token_count(std::string_view name, int64_t tokens) {
  if (tokens <= kMaxTokens) return;
  refuse(ErrorKind::value, name, text("at most ", kMaxTokens, " tokens in a call"), text(tokens));
}

void check_width(std::string_view name, int64_t width, int64_t least) {
  if (width >= least && width <= kMaxWidth) return;
  refuse(ErrorKind::value, name, text("a width of ", least, " to ", kMaxWidth), text(width));
}

void check_encoding(Named cache, Named scale, Named offset, DType activations, int64_t heads) {
  const DType type = cache.tensor.dtype;
  if (!is_quantised(type) && type != activations) {
    refuse(ErrorKind::type, cache.name, text(activations, ", as the input, or an 8-bit type"),
           text(type));
  }
  check_scales(cache.name, type, cache.tensor.shape[-1], scale, offset, heads);
}

void check_scales(std::string_view cache, DType type, int64_t width, Named scale, Named offset,
                  int64_t heads) {
  if (is_quantised(type) && !scale.tensor) {
    refuse(ErrorKind::value, scale.name, text("a scale, as ", cache, " is ", type), "none");
  }
  if (!is_quantised(type) && scale.tensor) {
    refuse(ErrorKind::value, scale.name, text("none, as ", cache, " is ", type), "a scale");
  }
  if (offset.tensor && !scale.tensor) {
    refuse(ErrorKind::value, offset.name, text("none without ", scale.name), "an offset");
  }
  for (const Named& table : {scale, offset}) {
    const int64_t count = table.tensor.elements();
    if (!table.tensor || count == 1 || count == width || count == heads * width) continue;
    refuse(ErrorKind::value, table.name,
           heads == 1 ? text("1 or ", width, " elements")
                      : text("1, ", width, " or ", heads * width, " elements"),
           text(count));
  }
}

void check_nz(Named cache) {
  const Tensor& tensor = cache.tensor;
  const int64_t chunk = kNzChunkBytes / size_of(tensor.dtype);
  if (tensor.shape[-1] % chunk != 0) {
    refuse(ErrorKind::value, cache.name,
           text("a width that is a multiple of ", chunk, " for NZ in ", tensor.dtype),
           text(tensor.shape[-1]));
  }
  check_dense_pages(cache, "NZ");
}

void check_dense_pages(Named cache, std::string_view why) {
  const Tensor& tensor = cache.tensor;
  if (tensor.elements() == 0 || is_dense(tensor.slice(0, 0, 1))) return;
  refuse(ErrorKind::value, cache.name, text("dense pages for ", why),
         text("shape ", tensor.shape, " with strides ", tensor.strides));
}

void check_index_range(Named index, int64_t capacity, std::string_view what) {
  // With no branch in it, this loop is vectorised. The sign bit is set by a value past the end.
  uint64_t past_end = 0;
  for_each_index(index.tensor, [&](int64_t value) {
    past_end |= (capacity - 1 - static_cast<uint64_t>(value)) & ~static_cast<uint64_t>(value);
  });
  if (past_end >> 63 == 0) return;
  int64_t position = 0;
  for_each_index(index.tensor, [&](int64_t value) {
    if (value >= capacity) [[unlikely]] {
      refuse(ErrorKind::index, index.name, text("values below ", capacity, ", the cache's ", what),
             text(value, " at position ", position));
    }
    ++position;
  });
}

}  // namespace latentops
