#include "ops/attention/op.h"

#include <cmath>
#include "core/builtins.h"

#include "attention/attention.h"
#include "latentops/check.h"
#include "ops/host_rules.h"

namespace latentops::ops::attention {
namespace {

constexpr std::array kMaskTypes = {DType::boolean, DType::fp16, DType::bf16, DType::fp32};

void check_mask(const Tensor& mask, const Dims& scores) {
  bool fits = mask.rank() <= scores.rank();
  for (int axis = -1; fits && axis >= -mask.rank(); --axis) {
    fits = mask.shape[axis] == 1 || mask.shape[axis] == scores[axis];
  }
  if (fits) return;
  refuse(ErrorKind::value, "mask", text("a shape that broadcasts to ", scores), text(mask.shape));
}

void check(const Args& args) {
  check_rank("q", args.q, 4, "[B, Nq, H, D]");
  check_rank("k", args.k, 4, "[B, Nk, Hk, D]");
  check_rank("v", args.v, 4, "[B, Nk, Hk, Dv]");
  const Dims& q = args.q.shape;
  const Dims& k = args.k.shape;
  check_queries({"q", args.q});
  check_token_count("q", q[0]);
  check_token_count("q", q[0] * q[1]);
  check_type("k", args.k, args.q.dtype);
  check_shape("k", args.k, {q[0], k[1], k[2], q[3]});
  check_token_count("k", k[1]);
  if (q[2] > 0 && (k[2] == 0 || q[2] % k[2] != 0)) {
    refuse(ErrorKind::value, "k", text("a number of heads that divides q's ", q[2]), text(k[2]));
  }
  check_type("v", args.v, args.q.dtype);
  check_shape("v", args.v, {k[0], k[1], k[2], args.v.shape[3]});
  check_width("v", args.v.shape[3]);
  if (!std::isnan(args.scale)) check_scale(args.scale);
  if (args.mask) check_mask(args.mask, {q[0], q[2], q[1], k[1]});
  check_sinks(args.sinks, q[2]);
  check_window(args.window, args.causal);
}

std::string why_the_host_is_faster(const Args& args, const Site& /*site*/) {
  constexpr int64_t kWidestHead = 192;
  if (host_has_matrix_unit_for(args.q)) return kHostHasMatrixUnit;
  if (args.q.shape[3] > kWidestHead)
    return text("the host is faster on heads wider than ", kWidestHead);
  return {};
}

Attention as_attention(const Args& args) {
  const Dims& q = args.q.shape;
  return {.scoring = {.sequences = {.count = q[0],
                                    .tokens = q[0] * q[1],
                                    .max_length = args.k.shape[1],
                                    .causal = args.causal,
                                    .window = args.window},
                      .heads = q[2],
                      .key_heads = args.k.shape[2],
                      .queries = {RowSource::of(args.q)},
                      .keys = {RowSource::of(args.k)},
                      .scale = std::isnan(args.scale) ? 1 / std::sqrt(q[3]) : args.scale},
          .values = RowSource::of(args.v),
          .mask = args.mask ? &args.mask : nullptr,
          .sinks = Sinks::of(args.sinks),
          .out = RowSource::of(args.out),
          .lse = RowSource::of(with_axis(args.lse, 3))};
}

}  // namespace

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("q", args.q, kFloatTypes);
  schema.input("k", args.k, kFloatTypes);
  schema.input("v", args.v, kFloatTypes);
  schema.option("scale", args.scale);
  schema.option("causal", args.causal);
  schema.optional_input("mask", args.mask, kMaskTypes);
  schema.option("return_lse", args.return_lse);
  schema.start_appending();
  add_sinks(schema);
  schema.option("window", args.window);
  const auto of_q = [&](int axis) { return schema.axis(args.q, axis); };
  schema.output("out", args.out, args.q, {of_q(0), of_q(1), of_q(2), schema.axis(args.v, 3)});
  schema.output("lse", args.lse, DType::fp32, {of_q(0), of_q(1), of_q(2)}, &args.return_lse);
  schema.autocast(Autocast::low, args.q, args.k, args.v);
  schema.check(check);
  schema.declines(why_the_host_is_faster);
  add_attention_kernels<as_attention>(schema, 512);
  return schema.finish();
}

}  // namespace latentops::ops::attention

void latentops::attention(const AttentionArgs& args, const Context& context) {
  run_builtin(args, context);
}
