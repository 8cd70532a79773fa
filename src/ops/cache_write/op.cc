#include "ops/cache_write/op.h"

#include "cache/checks.h"
#include "cache/fused_write.h"
#include "cache/latent_cache.h"
#include "core/builtins.h"
#include "core/walk.h"
#include "latentops/check.h"
#include "ops/rope/op.h"

namespace latentops::ops::cache_write {
namespace {

void check_angles(const Args& args, int64_t tokens) {
  if (!args.cos && !args.sin) {
    if (args.positions)
      refuse(ErrorKind::value, "positions", "none without cos and sin", "a tensor");
    return;
  }
  if (!args.sin) refuse(ErrorKind::value, "sin", "a tensor, as cos is given", "none");
  if (!args.cos) refuse(ErrorKind::value, "cos", "a tensor, as sin is given", "none");
  check_rank("cos", args.cos, 2, args.positions ? "[positions, Dk]" : "[T, Dk]");
  int64_t rotary = rope_width(args.cache);
  if (rotary == 0) {  // The end of the latent is rotated instead.
    rotary = args.cos.shape[1];
    require(rotary <= latent_width(args.cache), "cos",
            text("a width of at most the rows' ", latent_width(args.cache)), rotary);
  }
  for (const Named& angles : {Named{"cos", args.cos}, Named{"sin", args.sin}}) {
    check_type_or_fp32(angles.name, angles.tensor, args.kv.dtype);
    check_shape(angles.name, angles.tensor, {args.positions ? args.cos.shape[0] : tokens, rotary});
  }
  rope::check_even_width("cos", args.cos);
  if (args.positions) check_shape("positions", args.positions, {tokens});
}

void check(const Args& args) {
  check_cache(kCacheNames, args.cache);
  check_rank("kv", args.kv, 2, "[T, Dv + Dk]");
  const int64_t tokens = args.kv.shape[0];
  const int64_t latent = latent_width(args.cache);
  const int64_t rotary = rope_width(args.cache);
  check_token_count("kv", tokens);
  check_shape("kv", args.kv, {tokens, latent + rotary});
  if (args.gamma) {
    check_type_or_fp32("gamma", args.gamma, args.kv.dtype);
    check_shape("gamma", args.gamma, {latent});
  }
  check_angles(args, tokens);
  check_shape("slots", args.slots, {tokens});
  check_epsilon(args.epsilon);
}

void check_indices(const Args& args) {
  check_index_range({"slots", args.slots}, slot_count(args.cache), "slots");
  for (int64_t token = 0; args.positions && token < args.kv.shape[0]; ++token) {
    const int64_t position = index_at(args.positions, token);
    if ((position >= 0 && position < args.cos.shape[0]) || index_at(args.slots, token) < 0)
      continue;
    refuse(ErrorKind::index, "positions", text("one of the ", args.cos.shape[0], " rows of cos"),
           text(position, " at position ", token));
  }
}

FusedWrite as_fused_write(const Args& args) {
  const CacheParts parts = parts_of(args.cache);
  const TokenRows kv = TokenRows::by_token(args.kv);
  return {.batches = 1,
          .heads = 1,
          .length = args.kv.shape[0],
          .normed = kv.columns(0, parts.latent.width),
          .rotary = kv.columns(parts.latent.width, parts.rope.width),
          .gamma = args.gamma ? &args.gamma : nullptr,
          .epsilon = args.epsilon,
          .cos = TokenRows::by_token(args.cos),
          .sin = TokenRows::by_token(args.sin),
          .positions = args.positions ? &args.positions : nullptr,
          .position_count = args.positions ? args.cos.shape[0] : 0,
          .style = args.rope,
          .rotary_group = args.cos ? args.cos.shape[1] : 0,
          .index = &args.slots,
          .key_part = parts.rope,
          .latent_part = parts.latent};
}

}  // namespace

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  add_cache(schema, kCacheNames, args.cache, Role::updated);
  schema.input("kv", args.kv, kFloatTypes);
  schema.optional_input("gamma", args.gamma, kFloatTypes);
  schema.optional_input("cos", args.cos, kFloatTypes);
  schema.optional_input("sin", args.sin, kFloatTypes);
  schema.input("slots", args.slots, kIndexTypes);
  schema.option("epsilon", args.epsilon);
  schema.option("rope", args.rope, rope::kStyles);
  schema.optional_input("positions", args.positions, kIndexTypes);
  schema.autocast(Autocast::activation, args.kv);
  schema.autocast(Autocast::weight, args.gamma, args.cos, args.sin);
  schema.check(check);
  schema.check_indices(check_indices);
  schema.fuses(
      "latent = head(kv); normed = rms_norm(latent, gamma, epsilon);"
      "key = tail(kv); rotated = rope(key, cos, sin, rope);"
      "write_rows(cache_latent, normed, slots); write_rows(cache_rope, rotated, slots)");
  schema.reference(reference);
  add_fused_write_kernels<as_fused_write>(schema);
  return schema.finish();
}

}  // namespace latentops::ops::cache_write

void latentops::cache_write(const CacheWriteArgs& args, const Context& context) {
  run_builtin(args, context);
}
