#include "ops/norms/op.h"

#include "core/builtins.h"
#include "latentops/check.h"
#include "norm/norm.h"
#include "ops/activation/op.h"

namespace latentops::ops::norms {
namespace {

template <class Args>
constexpr bool kHasGroups = requires(Args args) { args.groups; };
template <class Args>
constexpr bool kHasGelu = std::is_same_v<Args, LayerNormGeluArgs>;

template <class Args>
Norm as_norm(const Args& args) {
  Norm norm{.x = args.x,
            .weight = args.weight,
            .bias = args.bias,
            .centres = true,
            .epsilon = args.epsilon,
            .out = args.out};
  if constexpr (kHasGroups<Args>) norm.groups = args.groups;
  if constexpr (kHasGelu<Args>) norm.activation = activation::gelu_by(args.approximate);
  if (std::is_same_v<Args, GroupNormSiluArgs>) norm.activation = Activation::silu;
  return norm;
}

Norm as_rms_norm(const RmsNormArgs& args) {
  return {.x = args.x, .weight = args.gamma, .epsilon = args.epsilon, .out = args.out};
}

Norm as_added_norm(const AddRmsNormArgs& args) {
  return {.x = args.x,
          .residual = args.residual,
          .weight = args.gamma,
          .epsilon = args.epsilon,
          .out = args.out,
          .sum = args.sum};
}

void check_weights(std::string_view name, const Tensor& weights, const Tensor& x) {
  require(x.rank() >= 1, "x", "shape [..., D]", x.shape);
  if (!weights) return;
  check_type_or_fp32(name, weights, x.dtype);
  check_shape(name, weights, {x.shape[-1]});
}

template <class Args>
void check(const Args& args) {
  if constexpr (kHasGroups<Args>) {
    require(args.x.rank() >= 2, "x", "shape [B, ..., C], with the channels last", args.x.shape);
    const int64_t channels = args.x.shape[-1];
    if (args.groups < 1 || channels % args.groups != 0)
      refuse(ErrorKind::value, "groups",
             text("a number that divides the ", channels, " channels on x's last axis"),
             text(args.groups));
  }
  check_weights("weight", args.weight, args.x);
  check_weights("bias", args.bias, args.x);
  check_epsilon(args.epsilon);
}

template <class Args>
Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("x", args.x, kDifferentiableTypes);
  if constexpr (kHasGroups<Args>) schema.option("groups", args.groups);
  schema.optional_input("weight", args.weight, kDifferentiableTypes);
  schema.optional_input("bias", args.bias, kDifferentiableTypes);
  schema.option("epsilon", args.epsilon);
  if constexpr (kHasGelu<Args>)
    schema.option("approximate", args.approximate, activation::kApproximations);
  schema.output("out", args.out, args.x);
  schema.autocast(Autocast::activation, args.x);
  schema.autocast(Autocast::weight, args.weight, args.bias);
  schema.check(check<Args>);
  if (std::is_same_v<Args, GroupNormArgs>) {
    // The optimiser keeps two-dimensional images channels-last, and no other tensor.
    schema.declines([](const Args& given, const Site& site) {
      return site.is_transposed && given.x.rank() != 4 ? "its channels may not lie last" : "";
    });
  }
  if (kHasGelu<Args>)
    schema.fuses("n = layer_norm(x, weight, bias, epsilon); out = gelu(n, approximate)");
  if (std::is_same_v<Args, GroupNormSiluArgs>)
    schema.fuses("n = group_norm(x, groups, weight, bias, epsilon); out = silu(n)");
  add_norm_forward<as_norm<Args>>(schema);
  schema.differentiates(args.x, args.weight, args.bias);
  add_norm_backward<as_norm<Args>>(schema);
  return schema.finish();
}

}  // namespace

Declaration declare_layer_norm() { return declare<LayerNormArgs>(); }
Declaration declare_layer_norm_gelu() { return declare<LayerNormGeluArgs>(); }
Declaration declare_group_norm() { return declare<GroupNormArgs>(); }
Declaration declare_group_norm_silu() { return declare<GroupNormSiluArgs>(); }

Declaration declare_rms_norm() {
  Schema<RmsNormArgs> schema;
  const RmsNormArgs& args = schema.args;
  schema.input("x", args.x, kDifferentiableTypes);
  schema.input("gamma", args.gamma, kDifferentiableTypes);
  schema.option("epsilon", args.epsilon);
  schema.output("out", args.out, args.x);
  schema.autocast(Autocast::activation, args.x);
  schema.autocast(Autocast::weight, args.gamma);
  schema.check([](const RmsNormArgs& given) {
    check_weights("gamma", given.gamma, given.x);
    check_epsilon(given.epsilon);
  });
  add_norm_forward<as_rms_norm>(schema);
  schema.differentiates(args.x, args.gamma);
  add_norm_backward<as_rms_norm>(schema);
  return schema.finish();
}

Declaration declare_add_rms_norm() {
  Schema<AddRmsNormArgs> schema;
  const AddRmsNormArgs& args = schema.args;
  schema.input("x", args.x, kDifferentiableTypes);
  schema.input("residual", args.residual, kDifferentiableTypes);
  schema.input("gamma", args.gamma, kDifferentiableTypes);
  schema.option("epsilon", args.epsilon);
  schema.output("out", args.out, args.x);
  schema.output("sum", args.sum, args.residual);  // So neither input need be saved.
  schema.autocast(Autocast::activation, args.x, args.residual);
  schema.autocast(Autocast::weight, args.gamma);
  schema.check([](const AddRmsNormArgs& given) {
    check_type("residual", given.residual, given.x.dtype);
    check_shape("residual", given.residual, given.x.shape);
    check_weights("gamma", given.gamma, given.x);
    check_epsilon(given.epsilon);
  });
  schema.fuses("sum = add(x, residual); out = rms_norm(sum, gamma, epsilon)");
  add_norm_forward<as_added_norm>(schema);
  schema.differentiates(args.x, args.residual, args.gamma);
  schema.saves(args.gamma, args.sum);
  add_norm_backward<as_added_norm>(schema);
  return schema.finish();
}

}  // namespace latentops::ops::norms

namespace latentops {

void rms_norm(const RmsNormArgs& args, const Context& context) { run_builtin(args, context); }
void add_rms_norm(const AddRmsNormArgs& args, const Context& context) {
  run_builtin(args, context);
}
void layer_norm(const LayerNormArgs& args, const Context& context) { run_builtin(args, context); }
void layer_norm_gelu(const LayerNormGeluArgs& args, const Context& context) {
  run_builtin(args, context);
}
void group_norm(const GroupNormArgs& args, const Context& context) { run_builtin(args, context); }
void group_norm_silu(const GroupNormSiluArgs& args, const Context& context) {
  run_builtin(args, context);
}

}  // namespace latentops
