// DeepSeek V4's formats of rows, whose bytes are made and read here from their definitions.
#include <algorithm>
#include <cmath>

#include "exact_attention.h"
#include "test_cache.h"

namespace latentops::test {
namespace {

class V4Rows : public OnBackend {};
LATENTOPS_ON_EACH_BACKEND(V4Rows);

using Bytes = std::vector<uint8_t>;

constexpr DType kE4M3 = DType::fp8_e4m3fn;
constexpr std::array kFp4Sizes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};

struct V4Kind {
  CacheFormat format;
  int64_t group;
  bool is_planar;

  bool is_fp4() const { return group == 16; }
  int64_t tail() const { return format == CacheFormat::fp8_ds_v4 ? 64 : 0; }
  int64_t value_bytes(int64_t width) const { return is_fp4() ? width / 2 : width + tail(); }
  int64_t row_bytes(int64_t width) const { return value_bytes(width) + width / group; }
};

constexpr std::array<V4Kind, 5> kV4Kinds = {{{CacheFormat::fp8_ds_v4, 64, true},
                                             {CacheFormat::mxfp8, 32, false},
                                             {CacheFormat::mxfp8_planar, 32, true},
                                             {CacheFormat::nvfp4, 16, false},
                                             {CacheFormat::nvfp4_planar, 16, true}}};

uint8_t nearest_fp4(double value) {
  size_t best = 0;
  for (size_t code = 1; code < kFp4Sizes.size(); ++code) {
    const double gain =
        std::abs(std::abs(value) - kFp4Sizes[best]) - std::abs(std::abs(value) - kFp4Sizes[code]);
    if (gain > 0 || (gain == 0 && code % 2 == 0)) best = code;
  }
  return static_cast<uint8_t>(best + (std::signbit(value) ? 8 : 0));
}

// A row's values and then its scales.
Bytes encoded(const V4Kind& kind, const Values& row) {
  const int64_t width = std::ssize(row);
  const int64_t body = width - kind.tail();
  Bytes bytes(kind.row_bytes(width));
  for (int64_t first = 0; first < body; first += kind.group) {
    double largest = 0;
    for (int64_t d = first; d < first + kind.group; ++d)
      largest = std::max(largest, std::abs(row[d]));
    uint8_t& byte = bytes[kind.value_bytes(width) + first / kind.group];
    byte = kind.is_fp4()
               ? encode(kE4M3, std::clamp(largest / 6, 0x1p-9, 448.0))
               : static_cast<uint8_t>(127 + std::ceil(std::log2(std::max(largest / 448, 1e-4))));
    for (int64_t d = first; d < first + kind.group; ++d) {
      if (kind.is_fp4()) {
        bytes[d / 2] |= nearest_fp4(row[d] / decode(kE4M3, byte)) << d % 2 * 4;
      } else {
        bytes[d] = encode(kE4M3, std::ldexp(row[d], 127 - byte));
      }
    }
  }
  for (int64_t d = body; d < width; ++d) {
    const uint32_t code = encode(DType::bf16, row[d]);
    bytes[2 * d - body] = code & 0xff;
    bytes[2 * d - body + 1] = code >> 8;
  }
  return bytes;
}

Values decoded(const V4Kind& kind, const Bytes& bytes, int64_t width) {
  const int64_t body = width - kind.tail();
  Values row(width);
  for (int64_t d = 0; d < width; ++d) {
    const int scale = bytes[kind.value_bytes(width) + d / kind.group];
    if (d >= body) {
      row[d] = decode(DType::bf16, bytes[2 * d - body] | bytes[2 * d - body + 1] << 8);
    } else if (kind.is_fp4()) {
      const int code = bytes[d / 2] >> d % 2 * 4 & 15;
      row[d] = (code < 8 ? 1 : -1) * kFp4Sizes.at(code % 8) * decode(kE4M3, scale);
    } else {
      row[d] = scale == 255 ? NAN : std::ldexp(decode(kE4M3, bytes[d]), scale - 127);
    }
  }
  return row;
}

class V4Cache : public LatentCache {
 public:
  static constexpr int64_t kPages = 3;

  V4Cache(const V4Kind& kind, int64_t width, Random& random, bool may_be_strided = false)
      : kind_(kind), page_size_(random.pick({1, 5, 16})) {
    const Spacing spacing = kind.is_planar ? random.pick({Spacing::dense, Spacing::page_gaps})
                            : may_be_strided && random.one_in(4)
                                ? Spacing::everywhere
                                : random.pick({Spacing::dense, Spacing::gaps});
    latent = memory_ =
        Array(DType::uint8, {kPages, page_size_, kind.row_bytes(width)}, spacing, random);
    latent_dim = width;
    format = kind.format;
  }

  int64_t slots() const { return kPages * page_size_; }
  const Array& memory() const { return memory_; }

  // Of a row's values and then its scales.
  std::vector<int64_t> positions(int64_t slot) const {
    const int64_t all = kind_.row_bytes(latent_dim);
    const int64_t values = kind_.is_planar ? kind_.value_bytes(latent_dim) : all;
    const int64_t page = slot / page_size_ * page_size_ * all;
    const int64_t row = slot % page_size_;
    std::vector<int64_t> found(all);
    for (int64_t b = 0; b < all; ++b)
      found[b] = page + (b < values ? row * values + b
                                    : page_size_ * values + row * (all - values) + b - values);
    return found;
  }

  Bytes bytes(int64_t slot) const {
    Bytes found;
    for (const int64_t at : positions(slot))
      found.push_back(std::to_integer<uint8_t>(*memory_.address(at)));
    return found;
  }

  void set(int64_t slot, const Bytes& given) const {
    const std::vector<int64_t> places = positions(slot);
    for (size_t b = 0; b < given.size(); ++b) *memory_.address(places[b]) = std::byte{given[b]};
  }

  Values row(int64_t slot) const { return decoded(kind_, bytes(slot), latent_dim); }

 private:
  V4Kind kind_;
  int64_t page_size_;
  Array memory_;
};

const V4Kind& random_v4_kind(Random& random) { return kV4Kinds.at(random.between(0, 4)); }
int64_t random_v4_width(Random& random) { return random.pick({64, 128, 320, 512}); }

// In bf16, so that many are ties. Each 16 have a size of their own, down to all zeros.
Array rows_of_many_sizes(int64_t tokens, int64_t width, Random& random) {
  double size = 1;
  return Array(DType::bf16, {tokens, width}).fill([&](int64_t i) {
    if (i % 16 == 0) size = random.pick({0.0, 1e-6, 0.01, 1.0, 1.0, 1.0, 3.0, 5000.0});
    return size * random.real(-2, 2);
  });
}

TEST(V4Sizes, AreFlashMlas) {
  std::vector<int64_t> sizes(kV4Kinds.size());
  std::ranges::transform(kV4Kinds, sizes.begin(), [](auto kind) { return kind.row_bytes(512); });
  EXPECT_EQ(sizes, (std::vector<int64_t>{584, 528, 528, 288, 288}));
}

TEST_P(V4Rows, AWriteHasTheDefinedBytes) {
  for (const V4Kind& kind : kV4Kinds) {
    for_each_seed(8, [&](Random& random) {
      const V4Cache cache(kind, random_v4_width(random), random);
      const Array kv = rows_of_many_sizes(6, cache.latent_dim, random);
      std::vector<int64_t> slots(6);
      for (int64_t& slot : slots) slot = random.between(-1, cache.slots() - 1);
      slots = with_sure_winners(slots);
      run(cache_write, {.cache = cache, .kv = kv, .slots = indices(slots)}, context());
      std::vector<int64_t> written;
      for (int64_t token = 0; token < 6; ++token) {
        if (slots[token] < 0 || std::count(slots.begin() + token, slots.end(), slots[token]) > 1)
          continue;
        ASSERT_EQ(cache.bytes(slots[token]), encoded(kind, kv.row(token)));
        std::ranges::copy(cache.positions(slots[token]), std::back_inserter(written));
      }
      ASSERT_TRUE(cache.memory().only_wrote(written));
    });
  }
}

TEST_P(V4Rows, AWriteNormalisesAndRotatesBeforeItRounds) {
  for (const V4Kind& kind : kV4Kinds) {
    Random random(0);
    const V4Cache cache(kind, 512, random);
    const Array kv = random_array(DType::bf16, {2, 512}, random);
    const Array gamma = random_array(DType::fp32, {512}, random);
    const Array cos = random_array(DType::fp32, {2, 64}, random);
    const Array sin = random_array(DType::fp32, {2, 64}, random);
    run(cache_write, {cache, kv, gamma, cos, sin, indices({2, 0}), 1e-6, RopeStyle::pairs},
        context());
    ExactRow exact_row = exact_norm(kv.row(1), gamma.row(0), 1e-6);
    std::ranges::copy(exact_rope({exact_row.end() - 64, exact_row.end()}, cos.row(1), sin.row(1),
                                 RopeStyle::pairs, 64),
                      exact_row.end() - 64);
    Values row;
    for (const Exact& each : exact_row) row.push_back(each.value);
    EXPECT_EQ(cache.bytes(0), encoded(kind, row));
  }
}

TEST_P(V4Rows, AnyBytesAreRead) {
  for (const V4Kind& kind : kV4Kinds) {
    for_each_seed(10, [&](Random& random) {
      const V4Cache cache(kind, random_v4_width(random), random, true);
      cache.memory().fill([&](int64_t) { return static_cast<double>(random.between(0, 255)); });
      const std::vector<int64_t> slots = {cache.slots() - 1, -1, 0, 2};
      const Array out(DType::fp32, {4, cache.latent_dim});
      run(cache_read, {cache, indices(slots), DType::fp32, out, Array(DType::fp32, {4, 0})},
          context());
      for (int64_t token = 0; token < 4; ++token) {
        const Values expected =
            slots[token] < 0 ? Values(cache.latent_dim) : cache.row(slots[token]);
        const Values got = out.row(token);
        for (size_t d = 0; d < got.size(); ++d) {
          const double rounded = decode(DType::fp32, encode(DType::fp32, expected[d]));
          ASSERT_TRUE(std::isnan(rounded) ? std::isnan(got[d]) : got[d] == rounded)
              << "column " << d << ": " << got[d] << " for " << rounded;
        }
      }
    });
  }
}

TEST_P(V4Rows, ANanSpoilsItsGroupAlone) {
  for (const V4Kind& kind : kV4Kinds) {
    Random random(0);
    const V4Cache cache(kind, 256, random);
    const Array kv = Array(DType::fp32, {1, 256}).fill([](int64_t d) { return d == 70 ? NAN : 1; });
    run(cache_write, {.cache = cache, .kv = kv, .slots = indices({0})}, context());
    const Values row = cache.row(0);
    for (int64_t d = 0; d < 256; ++d)
      EXPECT_EQ(std::isnan(row[d]), d / kind.group == 70 / kind.group);
  }
}

TEST_P(V4Rows, ACopyConvertsOrKeepsTheBytes) {
  for (const V4Kind& from : kV4Kinds) {
    for (const V4Kind& to : kV4Kinds) {
      Random random(from.group + 100 * to.group);
      const V4Cache source(from, 512, random, true);
      const V4Cache target(to, 512, random);
      Bytes stored = encoded(from, rows_of_many_sizes(1, 512, random).row(0));
      ++stored[from.value_bytes(512)];  // a scale that no write would have chosen
      source.set(1, stored);
      run(cache_copy, {source, indices({1, -1}), target, indices({2, 0})}, context());
      EXPECT_EQ(target.bytes(2), from.group == to.group ? stored : encoded(to, source.row(1)));
      EXPECT_EQ(target.bytes(0), encoded(to, Values(512)));
    }
  }
}

TEST_P(V4Rows, SparseAttentionOverTwoCachesMatchesFloat64) {
  for_each_seed(30, [&](Random& random) {
    const int64_t width = random_v4_width(random);
    const std::array kinds = {random_v4_kind(random), random_v4_kind(random)};
    const std::array caches = {V4Cache(kinds[0], width, random, true),
                               V4Cache(kinds[1], width, random, true)};
    std::array<Array, 2> lists;
    std::vector<Values> rows;
    for (const size_t i : {0, 1}) {
      caches[i].memory().reset(std::byte{0xff});
      for (int64_t slot = 0; slot < caches[i].slots(); slot += 2)
        caches[i].set(slot, encoded(kinds[i], unit_array(DType::fp32, {width}, random).row(0)));
      std::vector<int64_t> slots(random.pick({1, 20, 128}));
      for (int64_t& slot : slots) {
        slot = random.between(-1, caches[i].slots() - 1) & -2;
        if (slot >= 0) rows.push_back(caches[i].row(slot));
      }
      lists[i] = random_indices({1, std::ssize(slots)}, slots, random);
    }
    const int64_t heads = random.pick({1, 4, 16, 64, 70});
    const Array q = unit_array(kFloats.at(random.between(0, 2)), {1, heads, width}, random);
    const Array sinks = random_sinks(heads, random);
    const Array out = random_output(q.dtype, q.shape, random);
    const Array lse = random_output(DType::fp32, {1, heads}, random);
    const double scale = 1 / std::sqrt(width);
    run_in_exact_workspace(
        SparseMlaAttentionArgs{
            q, {}, caches[0], lists[0], scale, out, lse, sinks, caches[1], lists[1]},
        context(2));
    ExactAttention expected;
    for (int64_t head = 0; head < heads; ++head) {
      const Values query = q.row(head);
      Values scores;
      std::vector<const Values*> seen;
      for (const Values& row : rows) {
        scores.push_back(scale * dot(query, row));
        seen.push_back(&row);
      }
      expected.add(scores, seen, width, sink_of(sinks, head));
    }
    ASSERT_TRUE(expected.matches(out, lse));
  });
}

TEST(V4Refusals, NameTheArgument) {
  const auto refused = [](const LatentCache& cache) {
    return refusal(ErrorKind::value, [&] {
      const Tensor slots(nullptr, DType::int32, {0});
      output_specs(CacheReadArgs{cache, slots});
    });
  };
  const Array rows(DType::uint8, {2, 4, 584});
  EXPECT_EQ(refused({.latent = rows, .format = CacheFormat::mxfp8}),
            "[cache_read] cache_latent: expected rows of 528 bytes for format mxfp8, got 584");
  EXPECT_EQ(refused({.latent = rows, .latent_dim = 48, .format = CacheFormat::nvfp4}),
            "[cache_read] cache_latent_dim: expected a multiple of 32 for format nvfp4, got 48");
  EXPECT_EQ(refused({.latent = rows.slice(2, 0, 528), .format = CacheFormat::mxfp8_planar}),
            "[cache_read] cache_latent: expected dense pages for format mxfp8_planar, got shape "
            "[2, 4, 528] with strides [2336, 584, 1]");
}

}  // namespace
}  // namespace latentops::test
