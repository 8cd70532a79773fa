#include "test_cache.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace latentops::test {
namespace {

constexpr double kUnitRange =
    std::numbers::sqrt3;  // Uniform values within it have a variance of 1.
constexpr DType kOwn = DType::none;
constexpr DType kFp8 = DType::fp8_e4m3fn;
constexpr CacheFormat kByType = CacheFormat::automatic;

}  // namespace

const std::vector<CacheKind> kCacheKinds = {
    {"rows", kOwn, kOwn},
    {"split", kOwn, kOwn, kByType, true},
    {"nz", kOwn, kOwn, kByType, true, PageLayout::nz},
    {"nz rows", kOwn, kOwn, kByType, false, PageLayout::nz},
    {"int8", DType::int8, DType::int8, kByType, true},
    {"int8 nz", DType::int8, kOwn, kByType, true, PageLayout::nz},
    {"two fp8s", kFp8, DType::fp8_e5m2, kByType, true},
    {"fp8 keys", kOwn, kFp8, kByType, true},
    {"fp8 rows", kFp8, kFp8},
    {"e5m2 bytes", DType::fp8_e5m2, DType::fp8_e5m2, CacheFormat::fp8_e5m2},
    {"fp8_ds_mla", kFp8, DType::bf16, CacheFormat::fp8_ds_mla},
    {"fp8_ds_mla_fp16", kFp8, DType::fp16, CacheFormat::fp8_ds_mla_fp16},
    {"int8_tiled", DType::int8, DType::bf16, CacheFormat::int8_tiled},
};

const CacheKind& kind_named(std::string_view name) {
  return *std::ranges::find(kCacheKinds, name, &CacheKind::name);
}

CacheSize random_size(std::initializer_list<CacheKind> kinds, Random& random) {
  CacheSize size{random.between(1, 5), random.pick({1, 3, 4, 16, 20}),
                 random.pick({1, 7, 32, 33, 100, 130}), random.pick({0, 2, 6, 16, 34, 64})};
  for (const CacheKind& kind : kinds) {
    if (kind.has_scales()) size.latent = random.pick({128, 256});
    if (kind.layout != PageLayout::nz) continue;
    size.latent = (size.latent + 31) / 32 * 32;
    size.rope = size.rope / 32 * 32;
  }
  return size;
}

TestCache::TestCache(const CacheKind& kind, DType type, CacheSize sizes, Random& random,
                     bool may_be_strided)
    : size(sizes), kind_(kind) {
  if (kind_.latent == kOwn) kind_.latent = type;
  if (kind_.rope == kOwn) kind_.rope = type;
  const auto pages = [&](DType held, int64_t width) {
    const Spacing spacing =
        kind.layout == PageLayout::nz        ? random.pick({Spacing::dense, Spacing::page_gaps})
        : may_be_strided && random.one_in(6) ? Spacing::everywhere
                                             : random.pick({Spacing::dense, Spacing::gaps});
    return Array(held,
                 random.one_in(2) ? Dims{size.pages, size.page_size, width}
                                  : Dims{size.pages, size.page_size, 1, width},
                 spacing, random);
  };
  const int64_t row =
      kind.has_scales() ? size.latent + size.latent / 32 + 2 * size.rope : size.width();
  latent = rows_ =
      pages(kind.format == kByType ? kind_.latent : DType::uint8, kind.split ? size.latent : row);
  if (kind.split) rope = keys_ = pages(kind_.rope, size.rope);
  latent_dim = size.latent;
  format = kind.format;
  layout = kind.layout;
  if (!kind.has_scales()) make_scales(random);
}

void TestCache::make_scales(Random& random) {
  if (!kind_.split) {
    if (size_of(kind_.latent) == 1)
      dequant_scale = dequant_ = random_array(DType::fp32, {1}, random, 0.01, 0.1);
    return;
  }
  for (const int part : {0, 1}) {
    const int64_t width = part == 0 ? size.latent : size.rope;
    if (size_of(part == 0 ? kind_.latent : kind_.rope) > 1 || width == 0) continue;
    scales_[part] = random_array(DType::fp32, {random.pick({int64_t{1}, width})}, random, 20, 50);
    if (random.one_in(2))
      offsets_[part] = random_array(DType::fp32, {random.pick({int64_t{1}, width})}, random);
  }
  latent_scale = scales_[0];
  latent_offset = offsets_[0];
  rope_scale = scales_[1];
  rope_offset = offsets_[1];
}

TestCache::Field TestCache::field_of(int64_t column) const {
  if (column < size.latent) return {&rows_, column * size_of(kind_.latent), kind_.latent};
  const int64_t start = kind_.split ? 0
                                    : size.latent * size_of(kind_.latent) +
                                          (kind_.has_scales() ? size.latent / 32 : 0);
  return {kind_.split ? &keys_ : &rows_, start + (column - size.latent) * size_of(kind_.rope),
          kind_.rope};
}

std::vector<TestCache::Field> TestCache::fields() const {
  std::vector<Field> all;
  all.reserve(size.width());
  for (int64_t column = 0; column < size.width(); ++column) all.push_back(field_of(column));
  for (int64_t group = 0; kind_.has_scales() && group < size.latent / 128; ++group)
    all.push_back(scale_field(group));
  return all;
}

int64_t TestCache::position_of(const Field& field, int64_t slot, int64_t byte) const {
  const int64_t width = field.array->shape[-1];
  const int64_t d = (field.byte + byte) / size_of(field.array->dtype);
  if (layout == PageLayout::nd) return slot * width + d;
  const int64_t chunk = 32 / size_of(field.array->dtype);
  const int64_t rows = size.page_size;
  return slot / rows * rows * width + (d / chunk * rows + slot % rows) * chunk + d % chunk;
}

std::byte& TestCache::byte_of(const Field& field, int64_t slot, int64_t byte) const {
  return field.array->address(position_of(field, slot, byte))[byte % size_of(field.array->dtype)];
}

double TestCache::get(const Field& field, int64_t slot) const {
  uint32_t code = 0;
  for (int64_t b = 0; b < size_of(field.type); ++b)
    code |= std::to_integer<uint32_t>(byte_of(field, slot, b)) << 8 * b;
  return decode(field.type, code);
}

void TestCache::set(const Field& field, int64_t slot, double value) const {
  const uint32_t code = encode(field.type, value);
  for (int64_t b = 0; b < size_of(field.type); ++b)
    byte_of(field, slot, b) = static_cast<std::byte>(code >> 8 * b);
}

double TestCache::group_scale(int64_t slot, int64_t group) const {
  return get(scale_field(group), slot);
}

double TestCache::factor(int64_t slot, int64_t column) const {
  const bool is_key = column >= size.latent;
  if (kind_.has_scales()) return is_key ? 1 : 1 / group_scale(slot, column / 128);
  if (dequant_) return 1 / dequant_.get(0);
  const Array& table = scales_[is_key ? 1 : 0];
  return table ? table.get((column - (is_key ? size.latent : 0)) % table.elements()) : 1;
}

double TestCache::offset(int64_t column) const {
  const bool is_key = column >= size.latent;
  const Array& table = offsets_[is_key ? 1 : 0];
  return table ? table.get((column - (is_key ? size.latent : 0)) % table.elements()) : 0;
}

void TestCache::fill_bytes(uint8_t value) const {
  rows_.reset(std::byte{value});
  keys_.reset(std::byte{value});
}

void TestCache::set_row(int64_t slot, const std::vector<double>& values) const {
  for (int64_t group = 0; kind_.has_scales() && group < size.latent / 128; ++group)
    set(scale_field(group), slot, 0.02 + std::abs(values[group]) / 100);
  for (int64_t column = 0; column < size.width(); ++column)
    set(field_of(column), slot, values[column] * factor(slot, column) + offset(column));
}

void TestCache::set_random_row(int64_t slot, Random& random) const {
  std::vector<double> values(size.width());
  for (double& value : values) value = random.real(-kUnitRange, kUnitRange);
  set_row(slot, values);
}

std::vector<double> TestCache::row(int64_t slot) const {
  std::vector<double> values(size.width());
  for (int64_t column = 0; column < size.width() && slot >= 0; ++column)
    values[column] = (get(field_of(column), slot) - offset(column)) / factor(slot, column);
  return values;
}

std::vector<std::byte> TestCache::stored(int64_t slot) const {
  std::vector<std::byte> bytes;
  for (const Field& field : fields()) {
    for (int64_t b = 0; b < size_of(field.type); ++b) bytes.push_back(byte_of(field, slot, b));
  }
  return bytes;
}

testing::AssertionResult TestCache::holds(int64_t slot, const ExactRow& expected) const {
  for (int64_t group = 0; kind_.has_scales() && group < size.latent / 128; ++group) {
    double largest = 0;
    for (int64_t d = 0; d < 128; ++d)
      largest = std::max(largest, std::abs(expected[group * 128 + d].value));
    const auto scale_for = [&](double most) {
      return kind_.latent == DType::int8
                 ? most / 127
                 : std::exp2(std::ceil(std::log2(std::max(most / 448, 1e-4))));
    };
    const double scale = group_scale(slot, group);
    if (scale >= scale_for(largest * (1 - 1e-6)) && scale <= scale_for(largest * (1 + 1e-6)))
      continue;
    return testing::AssertionFailure()
           << "slot " << slot << ": a scale of " << scale << " for " << largest;
  }
  return holds_values(slot, expected);
}

testing::AssertionResult TestCache::holds_values(int64_t slot, const ExactRow& expected) const {
  for (int64_t column = 0; column < size.width(); ++column) {
    const Field field = field_of(column);
    const double by = std::isinf(factor(slot, column)) ? 0 : factor(slot, column);
    const Exact stored_value{
        expected[column].value * by + offset(column),
        std::max(expected[column].size, std::abs(expected[column].value)) * by +
            std::abs(offset(column))};
    auto result = is_close(field.type, get(field, slot), stored_value);
    if (!result) return result << " in slot " << slot << ", column " << column;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult TestCache::only_wrote(const std::vector<int64_t>& slots) const {
  for (const Array* array : {&rows_, &keys_}) {
    std::vector<int64_t> positions;
    for (const Field& field : fields()) {
      for (const int64_t slot : slots) {
        for (int64_t b = 0; field.array == array && slot >= 0 && b < size_of(field.type); ++b)
          positions.push_back(position_of(field, slot, b));
      }
    }
    if (auto result = array->only_wrote(positions); !result) return result;
  }
  return testing::AssertionSuccess();
}

Batch::Batch(std::vector<int64_t> key_counts, std::vector<int64_t> query_counts,
             int64_t rows_of_page, Random& random)
    : lengths(std::move(key_counts)), queries(std::move(query_counts)), page_size(rows_of_page) {
  const auto pages_for = [&](int64_t length) { return (length + page_size - 1) / page_size; };
  for (const int64_t length : lengths) pages += pages_for(length);
  std::vector<int64_t> unused(pages);
  std::iota(unused.begin(), unused.end(), 0);
  for (int64_t i = 1; i < pages; ++i) std::swap(unused[i], unused[random.between(0, i)]);

  const int64_t entries = pages_for(std::ranges::max(lengths)) + random.between(0, 2);
  std::vector<int64_t> table;
  for (const int64_t length : lengths) {
    pages_of.emplace_back(unused.end() - pages_for(length), unused.end());
    unused.resize(unused.size() - pages_for(length));
    for (int64_t entry = 0; entry < entries; ++entry)
      table.push_back(entry < pages_for(length) ? pages_of.back()[entry]
                                                : random.pick({-1, 1 << 30}));
  }
  tokens = std::reduce(queries.begin(), queries.end());
  block_table = random_indices({std::ssize(lengths), entries}, table, random);
  seq_lens = random_indices({std::ssize(lengths)}, lengths, random);
  if (std::ranges::count(queries, 1) < std::ssize(queries))
    query_lens = random_indices({std::ssize(lengths)}, queries, random);
}

Batch Batch::random(int64_t longest, Random& random) {
  std::vector<int64_t> lengths(random.between(1, 4));
  std::vector<int64_t> queries(lengths.size(), 1);
  for (int64_t& length : lengths) length = random.between(0, 20);
  lengths[random.between(0, std::ssize(lengths) - 1)] = random.between(longest / 2, longest);
  if (random.one_in(2))
    std::ranges::generate(queries, [&] { return random.pick({0, 1, 2, 3, 9}); });
  return {lengths, queries, random.pick({1, 4, 7, 16, 64, 128}), random};
}

int64_t Batch::first_seen(int64_t sequence) const {
  if (window == kNoWindow) return 0;
  return std::max<int64_t>(0, lengths[sequence] - queries[sequence] - window + 1);
}

void Batch::set_window(int64_t keys, Random& random) {
  window = keys;
  for (int64_t b = 0; b < std::ssize(lengths); ++b) {
    for (int64_t entry = 0; entry < first_seen(b) / page_size; ++entry)
      block_table.set(b * block_table.shape[1] + entry, random.pick({-1, 1 << 30}));
  }
}

void Batch::for_each_token(
    bool causal, const std::function<void(int64_t, const std::vector<int64_t>&)>& visit) const {
  for (int64_t b = 0, token = 0; b < std::ssize(lengths); ++b) {
    for (int64_t i = 0; i < queries[b]; ++i) {
      std::vector<int64_t> seen;
      for (int64_t j = 0; j < lengths[b]; ++j) {
        const int64_t position = lengths[b] - queries[b] + i;
        if (window != kNoWindow && j <= position - window) continue;
        if (!causal || j <= position) seen.push_back(slot(b, j));
      }
      visit(token++, seen);
    }
  }
}

std::vector<int64_t> Batch::used_slots() const {
  std::vector<int64_t> slots;
  for (int64_t b = 0; b < std::ssize(lengths); ++b) {
    for (int64_t j = first_seen(b); j < lengths[b]; ++j) slots.push_back(slot(b, j));
  }
  return slots;
}

Array random_indices(const Dims& shape, const std::vector<int64_t>& values, Random& random) {
  const Array array(random.pick({DType::int32, DType::int64}), shape,
                    random.pick({Spacing::dense, Spacing::everywhere}), random);
  return array.fill([&](int64_t i) { return static_cast<double>(values[i]); });
}

Array random_output(DType type, const Dims& shape, Random& random) {
  return {type, shape, random.pick({Spacing::dense, Spacing::gaps}), random};
}

Array unit_array(DType type, const Dims& shape, Random& random) {
  return random_array(type, shape, random, -kUnitRange, kUnitRange);
}

}  // namespace latentops::test
