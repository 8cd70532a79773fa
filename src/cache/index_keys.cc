#include "cache/index_keys.h"

#include "cache/checks.h"
#include "latentops/check.h"

namespace latentops {
namespace {

constexpr int64_t kScaleBytes = sizeof(float);
constexpr float kLeastScale = 0x1p-22F;  // 1e-4 / 448, rounded up to a power of two

}  // namespace

void check_index_keys(const Tensor& key_cache, int64_t width) {
  const bool is_fp8 = key_cache.dtype == DType::uint8;
  const bool has_head = key_cache.rank() == 4;
  if (!has_head)
    check_rank("key_cache", key_cache, 3, is_fp8 ? "[pages, P, D + 4]" : "[pages, P, D]");
  const Dims& shape = key_cache.shape;
  const int64_t row = width + (is_fp8 ? kScaleBytes : 0);
  check_shape("key_cache", key_cache,
              has_head ? Dims{shape[0], shape[1], 1, row} : Dims{shape[0], shape[1], row});
  if (is_fp8) check_dense_pages({"key_cache", key_cache}, "fp8 keys");
}

RowSource index_keys(const Tensor& key_cache) {
  RowSource part = RowSource::of(key_cache.rank() == 4 ? key_cache : with_axis(key_cache, 2));
  if (part.type != DType::uint8) return part;
  part.type = DType::fp8_e4m3fn;
  part.width -= kScaleBytes;
  part.layout.row_stride = part.width;
  const int64_t values = part.layout.pages == 0 ? 0 : part.layout.page_size * part.width;
  part.groups = {part.layout.from_byte(values), part.width, kLeastScale};
  part.groups.layout.row_stride = kScaleBytes;
  return part;
}

}  // namespace latentops
