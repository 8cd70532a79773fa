#include "write_case.h"

#include <cmath>
#include <set>

namespace latentops::test {
namespace {

bool is_nz(CacheMode mode) { return mode == CacheMode::pa_nz || mode == CacheMode::pa_blk_nz; }
bool is_by_block(CacheMode mode) { return mode >= CacheMode::pa_blk_bnsd; }

int64_t entries_per_sequence(const WriteShape& shape) {
  return is_by_block(shape.mode) ? (shape.length + shape.page_size - 1) / shape.page_size
                                 : shape.length;
}

// Runs of consecutive slots, with jumps, repeats and padding between them.
std::vector<int64_t> random_index(const WriteShape& shape, Random& random) {
  const int64_t capacity = shape.page_size * (shape.mode == CacheMode::norm ? 1 : shape.pages);
  const int64_t run = random.pick({1, 6, 1000});
  const int64_t padding = random.pick({5, 1000});
  std::vector<int64_t> values(shape.batches * entries_per_sequence(shape));
  int64_t slot = random.between(0, capacity - 1);
  for (int64_t& value : values) {
    slot = random.one_in(run) ? random.between(0, capacity - 1) : (slot + 1) % capacity;
    value = random.one_in(padding) ? -random.between(1, 3) : slot;
  }
  return with_sure_winners(values, [&](int64_t entry) {
    if (is_by_block(shape.mode)) return values[entry] / shape.page_size;
    return values[entry] + (shape.mode == CacheMode::norm ? entry / shape.length * capacity : 0);
  });
}

Array input(DType type, const Dims& shape, Random& random, bool irregular, double low,
            double high) {
  if (irregular) return random_array(type, shape, random, low, high);
  return Array(type, shape).fill([&](int64_t) { return random.real(low, high); });
}

WriteCase::Part make_part(const WriteShape& shape, DType type, int64_t width, Random& random,
                          bool irregular) {
  const auto spacing = [&](Spacing loose) {
    return irregular && random.one_in(2) ? loose : Spacing::dense;
  };
  const auto table = [&](double low, double high) {
    const Dims sizes =
        irregular ? random.pick({Dims{}, Dims{width}, Dims{shape.heads, width}}) : Dims{width};
    return input(DType::fp32, sizes, random, irregular, low, high);
  };
  WriteCase::Part part;
  const Dims sizes = shape.mode == CacheMode::norm
                         ? Dims{shape.batches, shape.heads, shape.page_size, width}
                         : Dims{shape.pages, shape.page_size, shape.heads, width};
  part.cache =
      Array(type, sizes, spacing(is_nz(shape.mode) ? Spacing::page_gaps : Spacing::gaps), random);
  if (size_of(type) == 1) part.scale = table(0.01, type == DType::int8 ? 60 : 200);
  if (part.scale && random.one_in(2)) part.offset = table(-9, 9);
  if (shape.outputs) {
    part.out = Array(shape.type, {shape.batches, shape.heads, shape.length, width},
                     spacing(Spacing::gaps), random);
  }
  return part;
}

std::vector<double> broadcast_row(const Array& array, int64_t b, int64_t n, int64_t s) {
  const Dims& shape = array.shape;
  return array.row((b % shape[0] * shape[1] + n % shape[1]) * shape[2] + s % shape[2]);
}

struct Written {
  std::vector<int64_t> cache, out;
};

void check_stored(const WriteShape& shape, const WriteCase::Part& part, int64_t slot, int64_t n,
                  const ExactRow& row, Written& written) {
  const int64_t width = std::ssize(row);
  const int64_t size = shape.page_size;
  const int64_t chunk = 32 / size_of(part.cache.dtype);
  for (int64_t d = 0; d < width; ++d) {
    int64_t position = (slot * shape.heads + n) * width + d;
    if (shape.mode == CacheMode::norm)
      position = ((slot / size * shape.heads + n) * size + slot % size) * width + d;
    if (is_nz(shape.mode)) {
      position = (slot / size * shape.heads + n) * size * width +
                 (d / chunk * size + slot % size) * chunk + d % chunk;
    }
    const auto at = [&](const Array& table) {
      return table.get((n * width + d) % table.elements());
    };
    const double scale = part.scale ? at(part.scale) : 1;
    const double offset = part.offset ? at(part.offset) : 0;
    const double value = row[d].value * scale;
    const double size_of_terms =
        part.scale ? row[d].size * scale + std::abs(value) + std::abs(offset) : row[d].size;
    ASSERT_TRUE(is_close(part.cache, position, {value + offset, size_of_terms})) << "slot " << slot;
    written.cache.push_back(position);
  }
}

}  // namespace

WriteCase::WriteCase(const WriteShape& sizes, Random& random, bool irregular) : shape(sizes) {
  const bool with_v = shape.key_with_v >= 0;
  const auto rows = [&](int64_t width) {
    return Dims{shape.batches, shape.heads, shape.length, width};
  };
  const auto weight_type = [&] { return irregular && random.one_in(3) ? DType::fp32 : shape.type; };
  const auto angles = [&] {
    Dims dims = rows(shape.rotary);
    for (int axis = 0; irregular && axis < 3; ++axis)
      dims[axis] = random.one_in(4) ? 1 : dims[axis];
    return input(weight_type(), dims, random, irregular, -1, 1);
  };
  kv = input(shape.type, rows(with_v ? shape.key_with_v : shape.latent + shape.rotary), random,
             irregular, -3, 3);
  gamma =
      input(weight_type(), {with_v ? shape.key_with_v : shape.latent}, random, irregular, -2, 2);
  cos = angles();
  sin = angles();
  if (with_v) v = input(shape.type, rows(shape.latent), random, irregular, -3, 3);
  key =
      make_part(shape, shape.key_type, with_v ? shape.key_with_v : shape.rotary, random, irregular);
  latent = make_part(shape, shape.latent_type, shape.latent, random, irregular);
  set_index(random_index(shape, random));
  if (!irregular) return;
  index =
      Array(random.pick({DType::int32, DType::int64}), {shape.batches, entries_per_sequence(shape)},
            random.pick({Spacing::dense, Spacing::everywhere}), random);
  index.fill([&](int64_t i) { return static_cast<double>(index_values[i]); });
  epsilon = random.pick({1e-5, 1e-6, 0.5});
  style = kStyles[random.between(0, 2)];
}

void WriteCase::set_index(const std::vector<int64_t>& values) {
  index_values = values;
  index = indices(values);
}

KvRmsNormRopeCacheArgs WriteCase::args() const {
  return {kv,        gamma,        cos,        sin,           index,   key.cache,  latent.cache,
          key.scale, latent.scale, key.offset, latent.offset, epsilon, shape.mode, shape.outputs,
          v,         style,        key.out,    latent.out};
}

void WriteCase::check() const {
  Written in_key;
  Written in_latent;
  std::set<int64_t> taken;
  // Backwards, because the last token wins.
  for (int64_t token = shape.batches * shape.length - 1; token >= 0; --token) {
    const int64_t b = token / shape.length;
    const int64_t s = token % shape.length;
    const int64_t size = shape.page_size;
    const int64_t entry =
        index_values[b * entries_per_sequence(shape) + (is_by_block(shape.mode) ? s / size : s)];
    int64_t slot = shape.mode == CacheMode::norm ? b * size + entry : entry;
    if (is_by_block(shape.mode)) slot = entry / size * size + s % size;
    const bool stored = entry >= 0 && taken.insert(slot).second;
    for (int64_t n = 0; n < shape.heads && (stored || shape.outputs); ++n) {
      const int64_t row = (b * shape.heads + n) * shape.length + s;
      const std::vector<double> x = kv.row(row);
      const auto split = x.begin() + gamma.shape[0];
      const ExactRow normed = exact_norm({x.begin(), split}, gamma.row(0), epsilon);
      const ExactRow key_row =
          exact_rope(v ? normed : exact({split, x.end()}), broadcast_row(cos, b, n, s),
                     broadcast_row(sin, b, n, s), style, shape.rotary);
      const ExactRow latent_row = v ? exact(v.row(row)) : normed;
      if (shape.outputs) {
        ASSERT_TRUE(row_is_close(key.out, row, key_row, in_key.out));
        ASSERT_TRUE(row_is_close(latent.out, row, latent_row, in_latent.out));
      }
      if (!stored) continue;
      ASSERT_NO_FATAL_FAILURE(check_stored(shape, key, slot, n, key_row, in_key));
      ASSERT_NO_FATAL_FAILURE(check_stored(shape, latent, slot, n, latent_row, in_latent));
    }
  }
  EXPECT_TRUE(key.cache.only_wrote(in_key.cache));
  EXPECT_TRUE(key.out.only_wrote(in_key.out));
  EXPECT_TRUE(latent.cache.only_wrote(in_latent.cache));
  EXPECT_TRUE(latent.out.only_wrote(in_latent.out));
}

void WriteCase::expect_untouched() const {
  for (const Array* array : {&key.cache, &key.out, &latent.cache, &latent.out})
    EXPECT_TRUE(array->only_wrote({}));
}

}  // namespace latentops::test
