// A cache of any format, whose bytes are found and decoded from the formats' definitions.
#pragma once

#include <vector>

#include "support.h"

namespace latentops::test {

struct CacheKind {
  const char* name;
  DType latent;  // none stands for the type that the test uses
  DType rope;
  CacheFormat format = CacheFormat::automatic;
  bool split = false;
  PageLayout layout = PageLayout::nd;

  bool has_scales() const { return format > CacheFormat::int8; }
};

// Every layout, encoding and way of giving scales.
extern const std::vector<CacheKind> kCacheKinds;
const CacheKind& kind_named(std::string_view name);

struct CacheSize {
  int64_t pages;
  int64_t page_size;
  int64_t latent = 512;
  int64_t rope = 64;

  int64_t slots() const { return pages * page_size; }
  int64_t width() const { return latent + rope; }
};

// Widths that all of `kinds` allow.
CacheSize random_size(std::initializer_list<CacheKind> kinds, Random& random);

// It starts as sentinel bytes. Columns count through the latent, and on through the rotary part.
class TestCache : public LatentCache {
 public:
  TestCache(const CacheKind& kind, DType type, CacheSize sizes, Random& random,
            bool may_be_strided = false);

  // 0xff is NaN in every float type, and as a scale.
  void fill_bytes(uint8_t value) const;
  // Rounded to what the format holds. Groups get scales that are no powers of two.
  void set_row(int64_t slot, const std::vector<double>& values) const;
  void set_random_row(int64_t slot, Random& random) const;
  std::vector<double> row(int64_t slot) const;
  // The stored bytes in column order, then the group scales.
  std::vector<std::byte> stored(int64_t slot) const;
  double group_scale(int64_t slot, int64_t group) const;

  // The row is these values, rounded once under the scales that the format prescribes.
  testing::AssertionResult holds(int64_t slot, const ExactRow& expected) const;
  // The same under the row's own scales, whatever they are.
  testing::AssertionResult holds_values(int64_t slot, const ExactRow& expected) const;
  testing::AssertionResult only_wrote(const std::vector<int64_t>& slots) const;

  CacheSize size;

 private:
  struct Field {
    const Array* array;
    int64_t byte;  // of the row
    DType type;
  };

  Field field_of(int64_t column) const;
  Field scale_field(int64_t group) const { return {&rows_, size.latent + 4 * group, DType::fp32}; }
  std::vector<Field> fields() const;
  int64_t position_of(const Field& field, int64_t slot, int64_t byte) const;
  std::byte& byte_of(const Field& field, int64_t slot, int64_t byte) const;
  double get(const Field& field, int64_t slot) const;
  void set(const Field& field, int64_t slot, double value) const;
  // A column stores value * factor + offset.
  double factor(int64_t slot, int64_t column) const;
  double offset(int64_t column) const;
  void make_scales(Random& random);

  CacheKind kind_;
  Array rows_;
  Array keys_;
  std::array<Array, 2> scales_;
  std::array<Array, 2> offsets_;
  Array dequant_;
};

// Sequences whose pages lie shuffled in a cache. Table entries that are not needed are nonsense.
struct Batch {
  Batch(std::vector<int64_t> key_counts, std::vector<int64_t> query_counts, int64_t rows_of_page,
        Random& random);
  // Ragged, with one sequence of up to `longest` tokens.
  static Batch random(int64_t longest, Random& random);

  int64_t slot(int64_t sequence, int64_t position) const {
    return pages_of[sequence][position / page_size] * page_size + position % page_size;
  }
  // Gives the queries a window, and spoils the table's entries for the pages before them all.
  void set_window(int64_t keys, Random& random);
  // The first position that a sequence's first query sees.
  int64_t first_seen(int64_t sequence) const;
  // Calls visit(token, the slots that it sees).
  void for_each_token(bool causal,
                      const std::function<void(int64_t, const std::vector<int64_t>&)>& visit) const;
  std::vector<int64_t> used_slots() const;

  std::vector<int64_t> lengths;
  std::vector<int64_t> queries;
  std::vector<std::vector<int64_t>> pages_of;
  int64_t page_size;
  int64_t pages = 1;
  int64_t tokens = 0;
  int64_t window = kNoWindow;
  Array block_table;
  Array seq_lens;
  Array query_lens;  // absent if they are all 1
};

// In int32 or int64, with any strides.
Array random_indices(const Dims& shape, const std::vector<int64_t>& values, Random& random);
// A tensor that an operator may write.
Array random_output(DType type, const Dims& shape, Random& random);
// With a variance of 1.
Array unit_array(DType type, const Dims& shape, Random& random);

}  // namespace latentops::test
