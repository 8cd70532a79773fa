#include "ops/mla_attention/op.h"

#include "attention/attention.h"
#include "cache/latent_cache.h"
#include "core/builtins.h"

namespace latentops::ops::mla_attention {
namespace {

void check(const Args& args) {
  check_mla(args);
  check_window(args.window, args.causal);
  check_paged_shapes({"q_latent", args.q_latent}, args.block_table, args.seq_lens, args.query_lens);
}

Attention as_attention(const Args& args) {
  Attention mla = mla_of(args);
  mla.scoring.sequences =
      Sequences::paged(args.q_latent.shape[0], args.block_table, args.seq_lens, args.query_lens,
                       args.cache.latent.shape[1], args.causal);
  mla.scoring.sequences.window = args.window;
  return mla;
}

}  // namespace

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("q_latent", args.q_latent, kFloatTypes);
  schema.optional_input("q_rope", args.q_rope, kFloatTypes);
  add_cache(schema, kCacheNames, args.cache, Role::input);
  schema.input("block_table", args.block_table, kIndexTypes);
  schema.input("seq_lens", args.seq_lens, kIndexTypes);
  schema.option("scale", args.scale);
  schema.optional_input("query_lens", args.query_lens, kIndexTypes);
  schema.option("causal", args.causal);
  schema.start_appending();
  add_sinks(schema);
  schema.option("window", args.window);
  schema.output("out", args.out, args.q_latent);
  schema.output("lse", args.lse, DType::fp32,
                {schema.axis(args.q_latent, 0), schema.axis(args.q_latent, 1)});
  schema.autocast(Autocast::low, args.q_latent, args.q_rope);
  schema.autocast(Autocast::cache, args.cache.latent);
  schema.check(check);
  schema.check_indices([](const Args& given) { check_table(as_attention(given).scoring); });
  schema.bounds_in_kernel(args.block_table);
  add_mla_kernels<as_attention>(schema);
  return schema.finish();
}

}  // namespace latentops::ops::mla_attention

void latentops::mla_attention(const MlaAttentionArgs& args, const Context& context) {
  run_builtin(args, context);
}
