#include "cache/reference.h"

#include <array>
#include <bit>
#include <cmath>

#include "latentops/numbers.h"

namespace latentops {
namespace {

// Byte by byte, since a row of bytes may have any address and stride.
struct StoredRow {
  const CacheLayout& layout;
  std::byte* first;

  std::byte& byte(size_t number) const {
    return first[layout.offset_of(static_cast<int64_t>(number))];
  }

  template <class T>
  T get(int64_t d) const {
    std::array<std::byte, sizeof(T)> bytes{};
    for (size_t i = 0; i < sizeof(T); ++i) bytes[i] = byte(d * sizeof(T) + i);
    return std::bit_cast<T>(bytes);
  }

  template <class T>
  void set(int64_t d, T value) const {
    const auto bytes = std::bit_cast<std::array<std::byte, sizeof(T)>>(value);
    for (size_t i = 0; i < sizeof(T); ++i) byte(d * sizeof(T) + i) = bytes[i];
  }
};

StoredRow row_at(const CacheLayout& layout, int64_t slot, int64_t head) {
  return {layout, layout.row(slot, head)};
}

// Column d of a row stores value * factor + offset.
struct Encoding {
  double factor = 1;
  double offset = -0.0;
};

Encoding encoding_of(const RowSource& part, int64_t slot, int64_t d) {
  if (part.groups) {
    return {1 / double{row_at(part.groups.layout, slot, 0).get<float>(d / part.groups.width)}};
  }
  Encoding encoding;
  if (part.scale != nullptr) encoding.factor = read_value(*part.scale, d % part.scale->elements());
  if (part.scale_divides) encoding.factor = 1 / encoding.factor;
  if (part.offset != nullptr)
    encoding.offset = read_value(*part.offset, d % part.offset->elements());
  return encoding;
}

void write_group_scales(const RowSource& part, int64_t slot, const Row& values) {
  for (int64_t group = 0; group < part.group_count(); ++group) {
    double largest = 0;
    for (int64_t d = group * part.groups.width; d < (group + 1) * part.groups.width; ++d) {
      if (std::isnan(values[d]) || std::abs(values[d]) > largest) largest = std::abs(values[d]);
    }
    row_at(part.groups.layout, slot, 0)
        .set(group, scale_for_group(part.type, static_cast<float>(largest), part.groups.least));
  }
}

}  // namespace

Row read_slot(const RowSource& part, int64_t slot, int64_t head) {
  Row values(part.width);
  for (int64_t d = 0; d < part.width && slot >= 0; ++d) {
    const double stored = visit_stored(
        part.type, [&]<class T>(T) { return to_float(row_at(part.layout, slot, head).get<T>(d)); });
    const Encoding encoding = encoding_of(part, slot, d);
    values[d] = (encoding.offset == 0 ? stored : stored - encoding.offset) / encoding.factor;
  }
  return values;
}

void write_slot(const RowSource& part, int64_t slot, const Row& values, int64_t head) {
  if (slot < 0) return;
  write_group_scales(part, slot, values);
  for (int64_t d = 0; d < part.width; ++d) {
    const Encoding encoding = encoding_of(part, slot, d);
    const auto stored = static_cast<float>(values[d] * encoding.factor + encoding.offset);
    visit_stored(part.type, [&]<class T>(T) {
      row_at(part.layout, slot, head).set(d, from_float<T>(stored));
    });
  }
}

void copy_stored(const RowSource& source, int64_t from, const RowSource& target, int64_t to) {
  for (int64_t b = 0; b < source.row_bytes(); ++b)
    row_at(target.layout, to, 0).byte(b) = row_at(source.layout, from, 0).byte(b);
  for (int64_t group = 0; group < source.group_count(); ++group)
    row_at(target.groups.layout, to, 0)
        .set(group, row_at(source.groups.layout, from, 0).get<uint32_t>(group));
}

}  // namespace latentops
