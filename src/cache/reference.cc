#include "cache/reference.h"

#include <array>
#include <bit>
#include <cmath>

#include "core/scales.h"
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

// Where column d lies, if the whole row is counted in bf16 values. The body has a byte for each.
int64_t place_in_tail(const RowSource& part, int64_t d) { return d - part.body_width() / 2; }

// A stored value, before any scale.
float get_value(const RowSource& part, const StoredRow& row, int64_t d) {
  if (d >= part.body_width()) return to_float(row.get<Bf16>(place_in_tail(part, d)));
  if (part.type == kE2M1) return from_e2m1(row.get<uint8_t>(d / 2) >> (d % 2 * 4) & 15);
  return visit_stored(part.type, [&]<class T>(T) { return to_float(row.get<T>(d)); });
}

// Values are written in order.
void set_value(const RowSource& part, const StoredRow& row, int64_t d, float value) {
  if (d >= part.body_width()) return row.set(place_in_tail(part, d), from_float<Bf16>(value));
  if (part.type == kE2M1) {
    const uint32_t code = to_e2m1(value);
    return row.set(d / 2,
                   static_cast<uint8_t>(d % 2 == 0 ? code : row.get<uint8_t>(d / 2) | code << 4));
  }
  visit_stored(part.type, [&]<class T>(T) { row.set(d, from_float<T>(value)); });
}

// Column d of a row stores value * factor / divisor + offset.
struct Encoding {
  double factor = 1;
  double divisor = 1;
  double offset = -0.0;
};

Encoding encoding_of(const RowSource& part, int64_t slot, int64_t d) {
  if (d >= part.body_width()) return {};
  if (const GroupScales& groups = part.groups) {
    const StoredRow scales = row_at(groups.layout, slot, 0);
    const int64_t group = d / groups.width;
    const uint32_t bits =
        groups.are_bytes() ? scales.get<uint8_t>(group) : scales.get<uint32_t>(group);
    return {.divisor = decode_scale(groups.type, bits)};
  }
  Encoding encoding;
  if (part.scale != nullptr) {
    (part.scale_divides ? encoding.divisor : encoding.factor) =
        read_value(*part.scale, d % part.scale->elements());
  }
  if (part.offset != nullptr)
    encoding.offset = read_value(*part.offset, d % part.offset->elements());
  return encoding;
}

void write_group_scales(const RowSource& part, int64_t slot, const Row& values) {
  const GroupScales& groups = part.groups;
  for (int64_t group = 0; group < part.group_count(); ++group) {
    double largest = 0;
    for (int64_t d = group * groups.width; d < (group + 1) * groups.width; ++d) {
      if (std::isnan(values[d]) || std::abs(values[d]) > largest) largest = std::abs(values[d]);
    }
    const bool is_padding = group * groups.width >= part.body_width();
    const uint32_t bits = is_padding ? 0
                                     : encode_scale(groups.type, part.type,
                                                    static_cast<float>(largest), groups.least);
    const StoredRow scales = row_at(groups.layout, slot, 0);
    groups.are_bytes() ? scales.set(group, static_cast<uint8_t>(bits)) : scales.set(group, bits);
  }
}

}  // namespace

Row read_slot(const RowSource& part, int64_t slot, int64_t head) {
  Row values(part.width);
  for (int64_t d = 0; d < part.width && slot >= 0; ++d) {
    const double stored = get_value(part, row_at(part.layout, slot, head), d);
    const auto [factor, divisor, offset] = encoding_of(part, slot, d);
    values[d] = (offset == 0 ? stored : stored - offset) * divisor / factor;
  }
  return values;
}

void write_slot(const RowSource& part, int64_t slot, const Row& values, int64_t head) {
  if (slot < 0) return;
  write_group_scales(part, slot, values);
  for (int64_t d = 0; d < part.width; ++d) {
    const auto [factor, divisor, offset] = encoding_of(part, slot, d);
    set_value(part, row_at(part.layout, slot, head), d,
              static_cast<float>(values[d] * factor / divisor + offset));
  }
}

void copy_stored(const RowSource& source, int64_t from, const RowSource& target, int64_t to) {
  for (int64_t b = 0; b < source.row_bytes(); ++b)
    row_at(target.layout, to, 0).byte(b) = row_at(source.layout, from, 0).byte(b);
  for (int64_t b = 0; b < source.scale_bytes(); ++b)
    row_at(target.groups.layout, to, 0).byte(b) = row_at(source.groups.layout, from, 0).byte(b);
}

}  // namespace latentops
