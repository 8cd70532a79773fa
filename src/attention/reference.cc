#include "attention/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cache/reference.h"
#include "core/interrupt.h"
#include "latentops/numbers.h"

namespace latentops {
namespace {

double mask_term(const Tensor& mask, const Query& query, int64_t head, int64_t position) {
  auto* at = static_cast<std::byte*>(mask.data) +
             (query.sequence * byte_stride(mask, -4) + head * byte_stride(mask, -3) +
              query.number * byte_stride(mask, -2) + position * byte_stride(mask, -1));
  if (mask.dtype == DType::boolean) return *at != std::byte{0} ? 0 : -kWideInfinity;
  return read_value(Tensor(at, mask.dtype, {1}), 0);
}

struct KeyPlace {
  int cache;
  int64_t slot;
};

void attend(const Attention& attention, const Query& query, int64_t head) {
  const Scoring& scoring = attention.scoring;
  std::vector<KeyPlace> places;
  Row scores;
  for (int cache = 0; cache < scoring.caches(); ++cache) {
    const Sequences& sequences = scoring.sequences_in(cache);
    const KeyRange keys = cache == 0 ? query.visible : sequences.reach_of(query.sequence);
    for (int64_t j = keys.begin; j < keys.end; ++j) {
      const int64_t slot = sequences.slot_of(query.sequence, j, scoring.keys_in(cache)[0].layout);
      const double term =
          attention.mask != nullptr ? mask_term(*attention.mask, query, head, j) : 0;
      if (slot < 0 || term == -kWideInfinity) continue;
      places.push_back({cache, slot});
      scores.push_back(reference_score(scoring, query.token, head, slot, cache) + term);
    }
  }
  const double largest = scores.empty() ? 0 : std::ranges::max(scores);
  double sum = 0;
  for (const double score : scores) sum += std::exp(score - largest);
  const double sunk = attention.sinks ? std::exp(attention.sinks[head] - largest) : 0;

  Row out(attention.out.width);
  for (size_t j = 0; j < places.size(); ++j) {
    const auto [cache, slot] = places[j];
    const RowSource& values =
        attention.has_own_values() ? attention.values : scoring.keys_in(cache)[0];
    const Row value = read_slot(values, slot, head / scoring.group());
    const double weight = std::exp(scores[j] - largest) / (sum + sunk);
    for (size_t d = 0; d < out.size(); ++d) out[d] += weight * value[d];
  }
  write_slot(attention.out, query.token, out, head);
  write_slot(attention.lse, query.token, {largest + std::log(sum)}, head);
}

}  // namespace

void for_each_query(const Sequences& sequences, const std::function<void(const Query&)>& visit) {
  for (int64_t b = 0, token = 0; b < sequences.count; ++b) {
    const int64_t queries = sequences.queries_of(b);
    for (int64_t number = 0; number < queries; ++number, ++token)
      visit({b, number, token, sequences.visible(number, queries, sequences.length_of(b))});
  }
}

double reference_score(const Scoring& scoring, int64_t token, int64_t head, int64_t slot,
                       int cache) {
  InterruptCheck()();
  double product = 0;
  for (size_t segment = 0; segment < scoring.keys.size(); ++segment) {
    const Row query = read_slot(scoring.queries[segment], token, head);
    const Row key = read_slot(scoring.keys_in(cache)[segment], slot, head / scoring.group());
    product = std::inner_product(query.begin(), query.end(), key.begin(), product);
  }
  return scoring.scale * product;
}

void reference_attention(const Attention& attention) {
  for_each_query(attention.scoring.sequences, [&](const Query& query) {
    for (int64_t head = 0; head < attention.scoring.heads; ++head) attend(attention, query, head);
  });
}

}  // namespace latentops
