// Attention as plain data. Every attention operator is a spelling of this one, and fills it in from
// arguments that it has checked.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "attention/sequences.h"
#include "attention/sinks.h"
#include "cache/latent_cache.h"
#include "cuda/queue.h"
#include "latentops/ops.h"
#include "latentops/schema.h"
#include "rows/layout.h"

namespace latentops {

// Sparse attention may take its keys from two caches, each with its own list of slots.
inline constexpr int kMaxCaches = 2;

// score = scale * query . key. A row is one or two segments; an absent one has no width.
struct Scoring {
  Sequences sequences{};
  int64_t heads = 0;
  int64_t key_heads = 1;  // each serves heads / key_heads neighbouring heads
  std::array<RowSource, 2> queries{};
  std::array<RowSource, 2> keys{};
  double scale = 1;
  // The second cache. Its rows are as wide as the first's, but may be encoded otherwise.
  Sequences extra_sequences{};
  std::array<RowSource, 2> extra_keys{};

  int caches() const { return extra_sequences.table != nullptr ? 2 : 1; }
  const Sequences& sequences_in(int cache) const {
    return cache == 0 ? sequences : extra_sequences;
  }
  const std::array<RowSource, 2>& keys_in(int cache) const {
    return cache == 0 ? keys : extra_keys;
  }
  // The most keys that one query may see, whatever the lengths are.
  int64_t most_visible() const { return sequences.most_visible() + extra_sequences.max_length; }
  int64_t group() const { return heads / key_heads; }
  int64_t depth() const { return keys[0].width + keys[1].width; }
};

struct Attention {
  Scoring scoring{};
  RowSource values{};            // absent if they are the keys' first segment
  const Tensor* mask = nullptr;  // broadcasts to [sequences, heads, queries, keys]
  Sinks sinks{};
  RowSource out{};
  RowSource lse{};  // rows of one value; may be absent

  bool has_own_values() const { return values.type != DType::none; }
};

void check_scale(double scale);
void check_mla_queries(const Tensor& q_latent, const Tensor& q_rope, const LatentCache& cache);
// A float cache needs queries of its own type.
void check_query_type(DType queries, const CacheNames& names, const LatentCache& cache);

// The checks that the MLA operators share.
template <class Args>
void check_mla(const Args& args) {
  check_cache(kCacheNames, args.cache);
  check_mla_queries(args.q_latent, args.q_rope, args.cache);
  check_scale(args.scale);
  check_query_type(args.q_latent.dtype, kCacheNames, args.cache);
  check_sinks(args.sinks, args.q_latent.shape[1]);
}

// Their Attention, but for its sequences.
template <class Args>
Attention mla_of(const Args& args) {
  const CacheParts parts = parts_of(args.cache);
  return {.scoring = {.heads = args.q_latent.shape[1],
                      .queries = {RowSource::of(args.q_latent), RowSource::of(args.q_rope)},
                      .keys = {parts.latent, parts.rope},
                      .scale = args.scale},
          .sinks = Sinks::of(args.sinks),
          .out = RowSource::of(args.out),
          .lse = RowSource::of(with_axis(args.lse, 2))};
}

inline void check_table(const Scoring& scoring) {
  for (int cache = 0; cache < scoring.caches(); ++cache)
    check_table(scoring.sequences_in(cache), scoring.heads, scoring.keys_in(cache)[0].layout);
}

void reference_attention(const Attention& attention);

// A GPU's lengths count as the longest possible. Without `out`, it is the cost of the scores.
Cost cost_of(const Attention& attention);

// An operator's first tile: the keys that the CPU decodes and scores at a time.
inline constexpr int kMaxBlockKeys = 192;
inline Tile key_tile(bool changes_bits) {
  return {"keys", 96, {48, 96, 144, kMaxBlockKeys}, changes_bits};
}

namespace cpu {

size_t attention_workspace(const Attention& attention, const Context& context);
void attend(const Attention& attention, const Context& context);

}  // namespace cpu

// For MLA alone: one key head, whose first segment is the values too, and no mask.
namespace cuda {

size_t attention_workspace(const Attention& attention);
void attend(const Attention& attention, Queue& queue);

}  // namespace cuda

// Gives an operator attention as its reference, and as its kernel on the CPU. A tile of keys is
// decoded once for a block of `queries`, counting each head that shares those keys.
template <auto kAsAttention, class Args>
void add_attention_kernels(Schema<Args>& schema, int64_t queries) {
  schema.tile(key_tile(true));
  schema.tile({"queries", queries, {queries / 2, queries, 2 * queries}, true});
  schema.cost([](const Args& args) { return cost_of(kAsAttention(args)); });
  schema.reference([](const Args& args) { reference_attention(kAsAttention(args)); });
  schema.kernel(
      DeviceType::cpu,
      [](const Args& args, const Context& context) { cpu::attend(kAsAttention(args), context); },
      [](const Args& args, const Context& context) {
        return cpu::attention_workspace(kAsAttention(args), context);
      });
}

// The same on every back end.
template <auto kAsAttention, class Args>
void add_mla_kernels(Schema<Args>& schema) {
  add_attention_kernels<kAsAttention>(schema, 128);
#ifdef LATENTOPS_HAS_CUDA
  cuda::add_kernel(
      schema, [](const Args& args, cuda::Queue& queue) { cuda::attend(kAsAttention(args), queue); },
      [](const Args& args) { return cuda::attention_workspace(kAsAttention(args)); });
#endif
}

}  // namespace latentops
