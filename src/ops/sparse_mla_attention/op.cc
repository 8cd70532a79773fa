#include "ops/sparse_mla_attention/op.h"

#include "attention/attention.h"
#include "cache/latent_cache.h"
#include "core/builtins.h"
#include "latentops/check.h"

namespace latentops::ops::sparse_mla_attention {
namespace {

constexpr auto kExtraNames = LATENTOPS_CACHE_NAMES("extra_cache");

void check_slots(Named slots, int64_t tokens) {
  check_rank(slots.name, slots.tensor, 2, "[T, K]");
  check_shape(slots.name, slots.tensor, {tokens, slots.tensor.shape[1]});
  check_token_count(slots.name, slots.tensor.shape[1]);
}

void check(const Args& args) {
  check_mla(args);
  check_slots({"slots", args.slots}, args.q_latent.shape[0]);
  if (!args.extra_cache.latent) {
    return require(!args.extra_slots, "extra_slots", "none without extra_cache", "a tensor");
  }
  require(static_cast<bool>(args.extra_slots), "extra_slots", "a tensor, as extra_cache is given",
          "none");
  check_cache(kExtraNames, args.extra_cache);
  check_same_widths(kExtraNames.cache, args.extra_cache, kCacheNames.cache, args.cache);
  check_query_type(args.q_latent.dtype, kExtraNames, args.extra_cache);
  check_slots({"extra_slots", args.extra_slots}, args.q_latent.shape[0]);
}

Attention as_attention(const Args& args) {
  Attention mla = mla_of(args);
  mla.scoring.sequences = Sequences::listed("slots", args.slots);
  if (args.extra_slots) {
    const CacheParts parts = parts_of(args.extra_cache);
    mla.scoring.extra_sequences = Sequences::listed("extra_slots", args.extra_slots);
    mla.scoring.extra_keys = {parts.latent, parts.rope};
  }
  return mla;
}

}  // namespace

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("q_latent", args.q_latent, kFloatTypes);
  schema.optional_input("q_rope", args.q_rope, kFloatTypes);
  add_cache(schema, kCacheNames, args.cache, Role::input);
  schema.input("slots", args.slots, kIndexTypes);
  schema.option("scale", args.scale);
  schema.start_appending();
  add_sinks(schema);
  add_cache(schema, kExtraNames, args.extra_cache, Role::input, /*is_optional=*/true);
  schema.optional_input("extra_slots", args.extra_slots, kIndexTypes);
  schema.output("out", args.out, args.q_latent);
  schema.output("lse", args.lse, DType::fp32,
                {schema.axis(args.q_latent, 0), schema.axis(args.q_latent, 1)});
  schema.autocast(Autocast::low, args.q_latent, args.q_rope);
  schema.autocast(Autocast::cache, args.cache.latent);
  schema.check(check);
  schema.check_indices([](const Args& given) { check_table(as_attention(given).scoring); });
  schema.bounds_in_kernel(args.slots);
  schema.bounds_in_kernel(args.extra_slots);
  add_mla_kernels<as_attention>(schema);
  return schema.finish();
}

}  // namespace latentops::ops::sparse_mla_attention

void latentops::sparse_mla_attention(const SparseMlaAttentionArgs& args, const Context& context) {
  run_builtin(args, context);
}
