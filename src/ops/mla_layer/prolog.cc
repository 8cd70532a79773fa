#include "cache/checks.h"
#include "cache/latent_cache.h"
#include "core/builtins.h"
#include "core/stages.h"
#include "ops/mla_layer/op.h"
#include "ops/rope/op.h"
#include "weights/matrix.h"

namespace latentops::ops::mla_layer {
namespace {

// Dn: the part of a head's query that is not rotated.
int64_t unrotated_width(const MlaPrologArgs& args) {
  return args.q_b.rows / args.heads - rope_width(args.cache);
}

void check_norm_of(const MlaPrologArgs& args, Named gamma, int64_t width,
                   std::string_view epsilon_name, double epsilon) {
  check_type_or_fp32(gamma.name, gamma.tensor, args.x.dtype);
  check_shape(gamma.name, gamma.tensor, {width});
  require(std::isfinite(epsilon) && epsilon >= 0, epsilon_name,
          "a finite number that is not negative", epsilon);
}

void check_query_weights(const MlaPrologArgs& args) {
  weights::check_matrix("q_b", args.q_b);
  if (args.q_a.data) {
    weights::check_matrix("q_a", args.q_a);
    weights::check_width(args.x, "q_a", args.q_a);
    require(args.q_a.rows > 0, "q_a", "a row or more", 0);
    require(static_cast<bool>(args.q_gamma), "q_gamma", "a tensor, as q_a is given", "none");
    check_norm_of(args, {"q_gamma", args.q_gamma}, args.q_a.rows, "q_epsilon", args.q_epsilon);
    weights::check_sizes("q_b", args.q_b, {1, args.q_b.rows, args.q_a.rows});
  } else {
    require(!args.q_gamma, "q_gamma", "none without q_a", "a tensor");
    weights::check_width(args.x, "q_b", args.q_b);
  }
  if (args.heads <= 0 || args.q_b.rows % args.heads != 0 || unrotated_width(args) < 0) {
    refuse(ErrorKind::value, "heads",
           text("a count that gives each an equal share of q_b's ", args.q_b.rows,
                " rows, at least the ", rope_width(args.cache), " that are rotated"),
           text(args.heads));
  }
}

void check_key_projection(const MlaPrologArgs& args) {
  weights::check_weight("kv_b", args.kv_b);
  const int64_t latent = latent_width(args.cache);
  const int64_t width = unrotated_width(args);
  if (args.is_split) return weights::check_sizes("kv_b", args.kv_b, {args.heads, latent, width});
  weights::check_sizes("kv_b", args.kv_b, {1, args.kv_b.rows, latent});
  if (args.kv_b.rows % args.heads != 0 || args.kv_b.rows / args.heads < width) {
    refuse(ErrorKind::value, "kv_b",
           text("an equal share of rows, at least ", width, ", for each of ", args.heads, " heads"),
           text(args.kv_b.rows, " rows"));
  }
}

void check_prolog(const MlaPrologArgs& args) {
  check_cache(kCacheNames, args.cache);
  check_rank("x", args.x, 2, "[T, D]");
  const int64_t tokens = args.x.shape[0];
  const int64_t latent = latent_width(args.cache);
  const int64_t rotary = rope_width(args.cache);
  check_token_count("x", tokens);
  check_query_weights(args);
  weights::check_matrix("kv_a", args.kv_a);
  weights::check_sizes("kv_a", args.kv_a, {1, latent + rotary, args.x.shape[1]});
  check_norm_of(args, {"kv_gamma", args.kv_gamma}, latent, "kv_epsilon", args.kv_epsilon);
  check_key_projection(args);
  for (const Named& angles : {Named{"cos", args.cos}, Named{"sin", args.sin}}) {
    check_type_or_fp32(angles.name, angles.tensor, args.x.dtype);
    check_type_or_fp32(angles.name, angles.tensor, args.dtype);
    check_shape(angles.name, angles.tensor, {tokens, rotary});
  }
  rope::check_even_width("cos", args.cos);
  check_shape("slots", args.slots, {tokens});
}

// The queries are rounded to the results' type, and the other values between stages to x's.
void prolog_stages(const MlaPrologArgs& args, Stages& stage) {
  const int64_t tokens = args.x.shape[0];
  const auto project = [&](const Tensor& x, const PackedWeight& weight, DType type) {
    const Tensor out = stage.make(type, {tokens, weight.rows});
    stage(LinearArgs{.x = x, .weight = weight, .activations = args.activations, .out = out});
    return out;
  };
  const Tensor kv = project(args.x, args.kv_a, args.x.dtype);
  Tensor source = args.x;
  if (args.q_a.data) {
    const Tensor low_rank = project(args.x, args.q_a, args.x.dtype);
    source = stage.make(args.x.dtype, low_rank.shape);
    stage(RmsNormArgs{low_rank, args.q_gamma, args.q_epsilon, source});
  }
  const int64_t width = args.q_b.rows / args.heads;
  const int64_t unrotated = unrotated_width(args);
  const Tensor q(project(source, args.q_b, args.dtype).data, args.dtype,
                 {tokens, args.heads, width});

  // A whole kv_b is summed over its rows, across its blocks, so x cannot be rounded for it.
  stage(HeadLinearArgs{.x = q.slice(2, 0, unrotated),
                       .weight = args.kv_b,
                       .rows = args.is_split ? args.kv_b.rows : unrotated,
                       .transposed = !args.is_split,
                       .activations = args.is_split ? args.activations : Activations::exact,
                       .out = args.q_latent});
  stage(RopeArgs{q.slice(2, unrotated, width), with_axis(args.cos, 1), with_axis(args.sin, 1),
                 args.rope, args.q_rope});
  // Last, so that a call that is interrupted has most likely left the cache alone.
  stage(CacheWriteArgs{args.cache, kv, args.kv_gamma, args.cos, args.sin, args.slots,
                       args.kv_epsilon, args.rope});
}

Cost prolog_cost(const MlaPrologArgs& args) {
  Cost cost{.in_bf16 = args.x.dtype == DType::bf16};
  const int64_t tokens = args.x.shape[0];
  if (args.q_a.data) weights::add_cost(cost, args.q_a, tokens, args.q_a.rows);
  weights::add_cost(cost, args.q_b, tokens, args.q_b.rows);
  weights::add_cost(cost, args.kv_a, tokens, args.kv_a.rows);
  weights::add_cost(cost, args.kv_b, tokens,
                    args.heads * (args.is_split ? args.kv_b.rows : unrotated_width(args)));
  return cost;
}

}  // namespace

Declaration declare_prolog() {
  using Args = MlaPrologArgs;
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("x", args.x, kFloatTypes);
  add_cache(schema, kCacheNames, args.cache, Role::updated);
  schema.input("slots", args.slots, kIndexTypes);
  schema.input("cos", args.cos, kFloatTypes);
  schema.input("sin", args.sin, kFloatTypes);
  weights::declare_weight(schema, "q_a", args.q_a, /*is_optional=*/true);
  schema.optional_input("q_gamma", args.q_gamma, kFloatTypes);
  weights::declare_weight(schema, "q_b", args.q_b);
  weights::declare_weight(schema, "kv_a", args.kv_a);
  schema.input("kv_gamma", args.kv_gamma, kFloatTypes);
  weights::declare_weight(schema, "kv_b", args.kv_b);
  schema.option("heads", args.heads);
  schema.option("is_split", args.is_split);
  schema.option("q_epsilon", args.q_epsilon);
  schema.option("kv_epsilon", args.kv_epsilon);
  schema.option("rope", args.rope, rope::kStyles);
  schema.option("activations", args.activations, weights::kActivationChoices);
  schema.option("dtype", args.dtype, kFloatChoices);
  const auto tokens = schema.axis(args.x, 0);
  const auto heads = schema.computed_from_widths([](const Args& given) { return given.heads; });
  schema.output("q_latent", args.q_latent, &args.dtype,
                {tokens, heads, schema.axis(args.kv_gamma, 0)});
  schema.output("q_rope", args.q_rope, &args.dtype, {tokens, heads, schema.axis(args.cos, 1)});
  schema.autocast(Autocast::low, args.x);
  schema.autocast(Autocast::weight, args.q_gamma, args.kv_gamma, args.cos, args.sin);
  schema.check(check_prolog);
  schema.check_indices([](const Args& given) {
    check_index_range({"slots", given.slots}, slot_count(given.cache), "slots");
  });
  schema.cost(prolog_cost);
  add_stages<prolog_stages>(schema);
  return schema.finish();
}

}  // namespace latentops::ops::mla_layer

void latentops::mla_prolog(const MlaPrologArgs& args, const Context& context) {
  run_builtin(args, context);
}
