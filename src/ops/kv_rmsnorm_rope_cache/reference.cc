#include <utility>

#include "latentops/numbers.h"
#include "norm/norm.h"
#include "ops/kv_rmsnorm_rope_cache/op.h"
#include "ops/rope/op.h"

namespace latentops::ops::kv_rmsnorm_rope_cache {
namespace {

struct Place {
  int64_t page;  // negative if the write is skipped
  int64_t row;
};

Place place_of(const Args& args, int64_t b, int64_t s) {
  const int64_t length = args.kv.shape[2];
  const int64_t page_size = args.k_cache.shape[1];
  const bool by_block = is_by_block(args.cache_mode);
  const int64_t i = read_index(
      args.index, by_block ? b * ceil_div(length, page_size) + s / page_size : b * length + s);
  if (i < 0) return {.page = -1, .row = 0};
  if (args.cache_mode == CacheMode::norm) return {.page = b, .row = i};
  return {.page = i / page_size, .row = (by_block ? s : i) % page_size};
}

// The row-major position in `cache` of value d of a row.
int64_t position_of(CacheMode mode, const Tensor& cache, Place place, int64_t n, int64_t d) {
  const Dims& shape = cache.shape;
  const int64_t width = shape[3];
  const int64_t page = place.page * shape[1] * shape[2] * width;
  if (mode == CacheMode::norm) return page + (n * shape[2] + place.row) * width + d;
  if (!is_nz(mode)) return page + (place.row * shape[2] + n) * width + d;
  const int64_t chunk = 32 / size_of(cache.dtype);
  return page + ((n * (width / chunk) + d / chunk) * shape[1] + place.row) * chunk + d % chunk;
}

void store(const Args& args, const Tensor& cache, const Tensor& scale, const Tensor& offset,
           Place place, int64_t n, const Row& values) {
  for (int64_t d = 0; d < std::ssize(values); ++d) {
    const int64_t channel = n * std::ssize(values) + d;
    double value = values[d];
    if (scale) value *= read_value(scale, channel % scale.elements());
    if (offset) value += read_value(offset, channel % offset.elements());
    write_value(cache, position_of(args.cache_mode, cache, place, n, d), value);
  }
}

// What goes to k_cache and to c_kv_cache.
std::pair<Row, Row> rows_of(const Args& args, int64_t row) {
  const Row cos = read_row(broadcast_rows(args.cos, args.kv), row);
  const Row sin = read_row(broadcast_rows(args.sin, args.kv), row);
  const Row gamma = read_row(args.gamma, 0);
  const Row kv = read_row(args.kv, row);
  const auto split = kv.begin() + std::ssize(gamma);
  const Row normed = reference_rms_norm({kv.begin(), split}, gamma, args.epsilon);
  const Row key = args.v ? normed : Row(split, kv.end());
  return {rope::rotated(key, cos, sin, args.rope, std::ssize(cos)),
          args.v ? read_row(args.v, row) : normed};
}

}  // namespace

void reference(const Args& args) {
  const int64_t heads = args.kv.shape[1];
  const int64_t length = args.kv.shape[2];
  for (int64_t row = 0; row < args.kv.shape[0] * heads * length; ++row) {
    const auto [key, latent] = rows_of(args, row);
    if (args.is_output_kv) {
      write_row(args.k_rope, row, key);
      write_row(args.c_kv, row, latent);
    }
    const int64_t n = row / length % heads;
    const Place place = place_of(args, row / length / heads, row % length);
    if (place.page < 0) continue;
    store(args, args.k_cache, args.k_rope_scale, args.k_rope_offset, place, n, key);
    store(args, args.c_kv_cache, args.c_kv_scale, args.c_kv_offset, place, n, latent);
  }
}

}  // namespace latentops::ops::kv_rmsnorm_rope_cache
