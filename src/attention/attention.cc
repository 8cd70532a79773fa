#include "attention/attention.h"

#include <cmath>

#include "latentops/check.h"
#include "latentops/numbers.h"

namespace latentops {
namespace {

// The keys of one cache that any query sees, and the pairs of a query and a key.
struct KeyCounts {
  double keys = 0;
  double pairs = 0;
};

// The sum of min(n, most) for n from 1 to `last`.
double sum_of_capped(double last, double most) {
  const double rising = std::clamp(last, 0.0, most);
  return rising * (rising + 1) / 2 + std::max(0.0, last - most) * most;
}

KeyCounts count_keys(Sequences sequences) {
  if (sequences.table != nullptr && sequences.table->device.type != DeviceType::cpu) {
    sequences.order = KeyOrder::dense;
    sequences.lengths = sequences.query_lengths = nullptr;
  }
  const auto most = static_cast<double>(sequences.most_visible());
  KeyCounts counts;
  for (int64_t b = 0; b < sequences.count; ++b) {
    const auto length = static_cast<double>(sequences.length_of(b));
    const auto queries = static_cast<double>(sequences.queries_of(b));
    counts.keys += queries > 0 ? static_cast<double>(sequences.reach_of(b).size()) : 0;
    counts.pairs += sequences.causal
                        ? sum_of_capped(length, most) - sum_of_capped(length - queries, most)
                        : queries * length;
  }
  return counts;
}

}  // namespace

void check_scale(double scale) {
  if (std::isfinite(static_cast<float>(scale))) return;
  refuse(ErrorKind::value, "scale", "a finite number", std::isnan(scale) ? "none" : text(scale));
}

void check_mla_queries(const Tensor& q_latent, const Tensor& q_rope, const LatentCache& cache) {
  check_rank("q_latent", q_latent, 3, "[T, H, Dv]");
  const int64_t tokens = q_latent.shape[0];
  const int64_t heads = q_latent.shape[1];
  check_shape("q_latent", q_latent, {tokens, heads, latent_width(cache)});
  check_queries({"q_latent", q_latent});
  if (q_rope) {
    check_type("q_rope", q_rope, q_latent.dtype);
    check_shape("q_rope", q_rope, {tokens, heads, rope_width(cache)});
  } else if (rope_width(cache) > 0) {
    refuse(ErrorKind::type, "q_rope", "a tensor, as the cache has a rotary part", "none");
  }
}

void check_query_type(DType queries, const CacheNames& names, const LatentCache& cache) {
  const DType latent = cache.latent.dtype;
  const DType rope = cache.rope ? cache.rope.dtype : latent;
  if (size_of(latent) == 1 || size_of(rope) == 1) return;
  if (queries != latent)
    refuse(ErrorKind::type, "q_latent", text(latent, ", as the ", names.cache), text(queries));
  if (rope != latent) refuse(ErrorKind::type, names.rope, text(latent), text(rope));
}

Cost cost_of(const Attention& attention) {
  const Scoring& scoring = attention.scoring;
  const auto& [first, second] = scoring.queries;
  const int64_t query_bytes = first.row_bytes() + second.row_bytes() + attention.out.row_bytes();
  Cost cost{.bytes = static_cast<double>(scoring.sequences.tokens * scoring.heads) *
                     static_cast<double>(query_bytes),
            .in_bf16 = first.type == DType::bf16};
  for (int cache = 0; cache < scoring.caches(); ++cache) {
    const KeyCounts counts = count_keys(scoring.sequences_in(cache));
    const auto& [latent, rope] = scoring.keys_in(cache);
    const int64_t key_bytes =
        latent.stored_bytes() + rope.stored_bytes() + attention.values.row_bytes();
    cost.operations += 2 * counts.pairs *
                       static_cast<double>(scoring.heads * (scoring.depth() + attention.out.width));
    cost.bytes += counts.keys * static_cast<double>(scoring.key_heads * key_bytes);
  }
  return cost;
}

}  // namespace latentops
