#include "attention/attention.h"

#include <cmath>

#include "cache/latent_cache.h"
#include "latentops/check.h"
#include "latentops/numbers.h"

namespace latentops {

void check_scale(double scale) {
  if (std::isfinite(static_cast<float>(scale))) return;
  refuse(ErrorKind::value, "scale", "a finite number", std::isnan(scale) ? "none" : text(scale));
}

void check_mla(const Tensor& q_latent, const Tensor& q_rope, const LatentCache& cache,
               double scale) {
  check_cache(kCacheNames, cache);
  check_rank("q_latent", q_latent, 3, "[T, H, Dv]");
  const int64_t tokens = q_latent.shape[0];
  const int64_t heads = q_latent.shape[1];
  check_shape("q_latent", q_latent, {tokens, heads, latent_width(cache)});
  check_queries({"q_latent", q_latent});
  check_type("q_rope", q_rope, q_latent.dtype);
  check_shape("q_rope", q_rope, {tokens, heads, rope_width(cache)});
  check_scale(scale);
  const DType latent = cache.latent.dtype;
  const DType rope = cache.rope ? cache.rope.dtype : latent;
  if (size_of(latent) == 1 || size_of(rope) == 1) return;
  if (q_latent.dtype != latent) {
    refuse(ErrorKind::type, "q_latent", text(latent, ", as the cache"), text(q_latent.dtype));
  }
  if (rope != latent) refuse(ErrorKind::type, kCacheNames.rope, text(latent), text(rope));
}

Attention mla_of(const Tensor& q_latent, const Tensor& q_rope, const LatentCache& cache,
                 double scale, const Tensor& out, const Tensor& lse) {
  const CacheParts parts = parts_of(cache);
  return {.scoring = {.heads = q_latent.shape[1],
                      .queries = {RowSource::of(q_latent), RowSource::of(q_rope)},
                      .keys = {parts.latent, parts.rope},
                      .scale = scale},
          .out = RowSource::of(out),
          .lse = RowSource::of(with_axis(lse, 2))};
}

Cost cost_of(const Attention& attention) {
  const Scoring& scoring = attention.scoring;
  Sequences sequences = scoring.sequences;
  if (sequences.table != nullptr && sequences.table->device.type != DeviceType::cpu) {
    sequences.order = KeyOrder::dense;
    sequences.lengths = sequences.query_lengths = nullptr;
  }
  double keys = 0;
  double pairs = 0;
  for (int64_t b = 0; b < sequences.count; ++b) {
    const auto length = static_cast<double>(sequences.length_of(b));
    const auto queries = static_cast<double>(sequences.queries_of(b));
    const double seeing = std::min(queries, length);
    keys += queries > 0 ? length : 0;
    pairs += sequences.causal ? seeing * (length - (seeing - 1) / 2) : queries * length;
  }
  const auto& [first, second] = scoring.queries;
  const int64_t key_bytes = scoring.keys[0].stored_bytes() + scoring.keys[1].stored_bytes() +
                            attention.values.row_bytes();
  const int64_t query_bytes = first.row_bytes() + second.row_bytes() + attention.out.row_bytes();
  return {
      2 * pairs * static_cast<double>(scoring.heads * (scoring.depth() + attention.out.width)),
      keys * static_cast<double>(scoring.key_heads * key_bytes) +
          static_cast<double>(sequences.tokens * scoring.heads) * static_cast<double>(query_bytes),
      first.type == DType::bf16};
}

}  // namespace latentops
