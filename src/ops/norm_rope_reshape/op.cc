#include "ops/norm_rope_reshape/op.h"

#include "cache/checks.h"
#include "cache/fused_write.h"
#include "core/builtins.h"
#include "latentops/check.h"
#include "ops/rope/op.h"

namespace latentops::ops::norm_rope_reshape {
namespace {

void check_param(const NormRopeReshapeParam& param, int64_t rotary) {
  check_epsilon(param.epsilon);
  const int64_t coeff = param.rotary_coeff;
  if (coeff < 2 || coeff % 2 != 0 || rotary % coeff != 0) {
    refuse(ErrorKind::value, "rotary_coeff",
           text("a positive even number that divides key_rope's width, ", rotary), text(coeff));
  }
  if (param.precision_mode != 0) {
    refuse(ErrorKind::value, "precision_mode", "0", text(param.precision_mode));
  }
}

void check(const Args& args) {
  check_rank("x", args.x, 3, "[T, 1, Dv]");
  check_rank("key_rope", args.key_rope, 2, "[T, Dk]");
  check_rank("key_cache", args.key_cache, 4, "[pages, P, 1, Dv + Dk]");
  const DType type = args.x.dtype;
  const int64_t tokens = args.x.shape[0];
  const int64_t latent = args.x.shape[2];
  const int64_t rotary = args.key_rope.shape[1];
  check_token_count("x", tokens);
  check_shape("x", args.x, {tokens, 1, latent});
  check_type_or_fp32("gamma", args.gamma, type);
  check_shape("gamma", args.gamma, {latent});
  check_type("key_rope", args.key_rope, type);
  check_shape("key_rope", args.key_rope, {tokens, rotary});
  rope::check_even_width("key_rope", args.key_rope);
  for (const Named& angles : {Named{"cos", args.cos}, Named{"sin", args.sin}}) {
    check_type_or_fp32(angles.name, angles.tensor, type);
    check_shape(angles.name, angles.tensor, {tokens, rotary});
  }
  check_shape("slot_mapping", args.slot_mapping, {tokens});
  const Dims& cache = args.key_cache.shape;
  check_type("key_cache", args.key_cache, type);
  check_shape("key_cache", args.key_cache, {cache[0], cache[1], 1, latent + rotary});
  check_param(args.param, rotary);
}

void check_indices(const Args& args) {
  const Dims& cache = args.key_cache.shape;
  check_index_range({"slot_mapping", args.slot_mapping}, cache[0] * cache[1], "slots");
}

FusedWrite as_fused_write(const Args& args) {
  const auto part = [&](int64_t first, int64_t width) {
    return RowSource::of(args.key_cache.slice(3, first, first + width));
  };
  const int64_t latent = args.x.shape[2];
  const int64_t rotary = args.key_rope.shape[1];
  // Groups of two are neighbouring pairs, which have a faster form.
  const bool pairs = args.param.rotary_coeff == rotary;
  return {.batches = 1,
          .heads = 1,
          .length = args.x.shape[0],
          .normed = TokenRows::by_token(args.x),
          .rotary = TokenRows::by_token(args.key_rope),
          .gamma = &args.gamma,
          .epsilon = args.param.epsilon,
          .cos = TokenRows::by_token(args.cos),
          .sin = TokenRows::by_token(args.sin),
          .style = pairs ? RopeStyle::pairs : RopeStyle::halves,
          .rotary_group = pairs ? rotary : 2 * rotary / args.param.rotary_coeff,
          .index = &args.slot_mapping,
          .index_name = "slot_mapping",
          .key_part = part(latent, rotary),
          .latent_part = part(0, latent)};
}

}  // namespace

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("x", args.x, kFloatTypes);
  schema.input("gamma", args.gamma, kFloatTypes);
  schema.input("key_rope", args.key_rope, kFloatTypes);
  schema.input("cos", args.cos, kFloatTypes);
  schema.input("sin", args.sin, kFloatTypes);
  schema.input("slot_mapping", args.slot_mapping, kIndexTypes);
  schema.updated("key_cache", args.key_cache, kFloatTypes);
  schema.option("epsilon", args.param.epsilon);
  schema.option("rotary_coeff", args.param.rotary_coeff);
  schema.option("precision_mode", args.param.precision_mode);
  schema.autocast(Autocast::cache, args.key_cache);
  schema.autocast(Autocast::activation, args.x, args.key_rope);
  schema.autocast(Autocast::weight, args.gamma, args.cos, args.sin);
  schema.check(check);
  schema.check_indices(check_indices);
  schema.reference(reference);
  add_fused_write_kernels<as_fused_write>(schema);
  return schema.finish();
}

}  // namespace latentops::ops::norm_rope_reshape

void latentops::norm_rope_reshape(const NormRopeReshapeArgs& args, const Context& context) {
  run_builtin(args, context);
}
