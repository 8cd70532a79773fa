// compress.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "test_cache.h"

namespace latentops::test {
namespace {

class Compress : public OnBackend {};
LATENTOPS_ON_EACH_ISA(Compress);

// Whole sequences, which calls take a piece at a time.
struct Texts {
  Texts(DType type, int64_t group, int64_t channels, bool overlaps, Random& random)
      : ratio(group),
        width(channels),
        overlap(overlaps),
        length(random.between(1, 3 * ratio + 5)),
        values(random_array(type, {kSequences * length, width * (overlap ? 2 : 1)}, random)),
        gates(random_array(type, values.shape, random, -3, random.pick({3, 300}))),
        bias(random_array(random.pick({type, DType::fp32}), {ratio, values.shape[1]}, random)) {}

  ExactRow entry(int64_t sequence, int64_t last) const {
    ExactRow row(width, Exact{0, 0});
    const int64_t first = std::max<int64_t>(0, last + 1 - ratio * (overlap ? 2 : 1));
    for (int64_t d = 0; d < width && (last + 1) % ratio == 0; ++d) {
      double sum = 0;
      for (int64_t t = first; t <= last; ++t) {
        const int64_t column = overlap && t / ratio == last / ratio ? width + d : d;
        const int64_t at = (sequence * length + t) * values.shape[1] + column;
        const double weight =
            std::exp(gates.get(at) + bias.get(t % ratio * bias.shape[1] + column));
        sum += weight;
        row[d].value += weight * values.get(at);
      }
      // A gate of 300 and its bias are added in fp32, whose step there is 3e-5.
      row[d] = {row[d].value / sum, 8};
    }
    return row;
  }

  static constexpr int64_t kSequences = 3;
  int64_t ratio;
  int64_t width;
  bool overlap;
  int64_t length;
  Array values;
  Array gates;
  Array bias;
};

// Each sequence has a ring of pages, and only the tokens that a later call needs are given one.
void check_in_pieces(const Texts& texts, Random& random, const Context& context) {
  constexpr int64_t kSequences = Texts::kSequences;
  const int64_t inputs = texts.values.shape[1];
  const int64_t page_size = random.pick({1, 3, 16});
  const int64_t entries = texts.length / page_size + 1;
  const int64_t ring = 4 * texts.ratio / page_size + 4;
  const Array state =
      random_output(DType::fp32, {kSequences * ring, page_size, 2 * inputs}, random);
  state.reset(std::byte{0xff});
  const auto first_needed = [&](int64_t done) {
    return std::max<int64_t>(0, (done / texts.ratio - (texts.overlap ? 1 : 0)) * texts.ratio);
  };
  std::vector<int64_t> done(kSequences);
  while (std::ranges::min(done) < texts.length) {
    std::vector<int64_t> counts;
    std::vector<int64_t> table(kSequences * entries, -1);
    std::vector<std::pair<int64_t, int64_t>> tokens;
    for (int64_t b = 0; b < kSequences; ++b) {
      counts.push_back(std::min(texts.length - done[b], random.pick<int64_t>({0, 1, 1, 5, 200})));
      const int64_t after = done[b] + counts[b];
      for (int64_t t = first_needed(done[b]); t < after; ++t) {
        if (t >= done[b]) tokens.emplace_back(b, t);
        if (t < done[b] || t >= first_needed(after))
          table[b * entries + t / page_size] = b * ring + t / page_size % ring;
      }
      done[b] = after;
    }
    const auto piece_of = [&](const Array& whole) {
      const Array piece(whole.dtype, {std::ssize(tokens), inputs},
                        random.pick({Spacing::dense, Spacing::everywhere}), random);
      return piece.fill([&](int64_t i) {
        const auto [b, t] = tokens[i / inputs];
        return whole.get((b * texts.length + t) * inputs + i % inputs);
      });
    };
    const Array out = random_output(texts.values.dtype, {std::ssize(tokens), texts.width}, random);
    run_in_exact_workspace(
        CompressArgs{piece_of(texts.values), piece_of(texts.gates), texts.bias, state,
                     random_indices({kSequences, entries}, table, random),
                     random_indices({kSequences}, done, random),
                     random_indices({kSequences}, counts, random), texts.overlap, out},
        context);
    std::vector<int64_t> written;
    for (int64_t i = 0; i < std::ssize(tokens); ++i)
      ASSERT_TRUE(row_is_close(out, i, texts.entry(tokens[i].first, tokens[i].second), written));
    ASSERT_TRUE(out.only_wrote(written));
  }
}

TEST_P(Compress, MatchesFloat64InAnyPieces) {
  for_each_seed(40, [&](Random& random) {
    const int64_t ratio = random.pick({1, 2, 4, 4, 7, 128});
    const Texts texts(kFloats.at(random.between(0, 2)), ratio,
                      ratio > 7 ? 5 : random.pick({1, 15, 64, 70, 128}), random.one_in(2), random);
    check_in_pieces(texts, random, context(2));
  });
}

TEST_P(Compress, HasTheSameBitsOnAnyThreads) {
  Random random(0);
  const Array values = random_array(DType::fp32, {400, 256}, random);
  const Array bias = random_array(DType::fp32, {4, 256}, random);
  const Array state(DType::fp32, {0, 400, 512});
  const Array table = random_indices({1, 1}, {-1}, random);
  const auto bytes_on = [&](int threads) {
    const Array out(DType::fp32, {400, 128});
    compress({values, values, bias, state, table, indices({400}), indices({400}), true, out},
             context(threads));
    return out.bytes();
  };
  EXPECT_EQ(bytes_on(1), bytes_on(3));
}

TEST(CompressRefusals, NameTheArgumentAndWriteNothing) {
  Random random(0);
  const Array values = random_array(DType::fp32, {2, 6}, random);
  const Array bias = random_array(DType::fp32, {4, 6}, random);
  const Array state(DType::fp32, {3, 2, 12});
  const Array out(DType::fp32, {2, 6});
  const auto refused = [&](ErrorKind kind, const std::vector<int64_t>& table, int64_t length) {
    return refusal(kind, [&] {
      compress({values, values, bias, state, random_indices({1, 2}, table, random),
                indices({length}), indices({2}), false, out});
    });
  };
  EXPECT_EQ(refused(ErrorKind::index, {-1, 0}, 4),
            "[compress] block_table: expected one of the cache's 3 pages, got -1 at [0, 0]");
  EXPECT_EQ(refused(ErrorKind::index, {0, 3}, 3),
            "[compress] block_table: expected one of the cache's 3 pages, got 3 at [0, 1]");
  EXPECT_EQ(
      refused(ErrorKind::value, {0, 1}, 1),
      "[compress] seq_lens: expected at least the 2 tokens of this call, got 1 at position 0");
  EXPECT_TRUE(state.only_wrote({}));
  EXPECT_TRUE(out.only_wrote({}));
}

}  // namespace
}  // namespace latentops::test
