#include "ops/sparse_mla_attention/op.h"

#include "attention/attention.h"
#include "cache/latent_cache.h"
#include "core/builtins.h"
#include "latentops/check.h"

namespace latentops::ops::sparse_mla_attention {
namespace {

void check(const Args& args) {
  check_mla(args.q_latent, args.q_rope, args.cache, args.scale);
  check_rank("slots", args.slots, 2, "[T, K]");
  check_shape("slots", args.slots, {args.q_latent.shape[0], args.slots.shape[1]});
  check_token_count("slots", args.slots.shape[1]);
}

Attention as_attention(const Args& args) {
  Attention mla = mla_of(args.q_latent, args.q_rope, args.cache, args.scale, args.out, args.lse);
  mla.scoring.sequences = {.order = KeyOrder::listed,
                           .count = args.slots.shape[0],
                           .tokens = args.slots.shape[0],
                           .max_length = args.slots.shape[1],
                           .table = &args.slots};
  return mla;
}

}  // namespace

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("q_latent", args.q_latent, kFloatTypes);
  schema.input("q_rope", args.q_rope, kFloatTypes);
  add_cache(schema, kCacheNames, args.cache, Role::input);
  schema.input("slots", args.slots, kIndexTypes);
  schema.option("scale", args.scale);
  schema.output("out", args.out, args.q_latent);
  schema.output("lse", args.lse, DType::fp32,
                {schema.axis(args.q_latent, 0), schema.axis(args.q_latent, 1)});
  schema.autocast(Autocast::low, args.q_latent, args.q_rope);
  schema.autocast(Autocast::cache, args.cache.latent);
  schema.check(check);
  schema.check_indices([](const Args& given) { check_table(as_attention(given).scoring); });
  schema.bounds_in_kernel(args.slots);
  add_mla_kernels<as_attention>(schema);
  return schema.finish();
}

}  // namespace latentops::ops::sparse_mla_attention

void latentops::sparse_mla_attention(const SparseMlaAttentionArgs& args, const Context& context) {
  run_builtin(args, context);
}
