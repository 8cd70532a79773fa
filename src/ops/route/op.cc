#include "ops/route/op.h"

#include <array>

#include "core/builtins.h"
#include "weights/matrix.h"

namespace latentops::ops::route {
namespace {

constexpr std::array<Choice, 3> kScorings = {
    {{"softmax", 0}, {"sigmoid", 1}, {"sqrt_softplus", 2}}};
constexpr std::array<Choice, 2> kGroupScores = {{{"top2", 0}, {"max", 1}}};

void check_within(std::string_view name, int64_t value, int64_t most, std::string_view what) {
  if (value < 1 || value > most)
    refuse(ErrorKind::value, name, text("1 to ", most, ", ", what), text(value));
}

void check_route(const RouteArgs& args) {
  const Tensor& logits = args.logits;
  require(logits.rank() > 0 && logits.shape[-1] > 0 && logits.shape[-1] <= weights::kMostExperts,
          "logits", "a last axis of 1 to 65536 experts", logits.shape);
  const int64_t experts = logits.shape[-1];
  if (args.bias) check_shape("bias", args.bias, {experts});
  if (args.groups < 1 || experts % args.groups != 0)
    refuse(ErrorKind::value, "groups", text("a divisor of the ", experts, " experts"),
           text(args.groups));
  check_within("top_groups", args.top_groups, args.groups, "the number of groups");
  check_within("top_k", args.top_k, experts / args.groups * args.top_groups,
               "the experts that it chooses from");
  require(std::isfinite(args.scale), "scale", "a finite number", args.scale);
}

}  // namespace

Declaration declare() {
  using Args = RouteArgs;
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("logits", args.logits, kFloatTypes);
  schema.option("top_k", args.top_k);
  schema.optional_input("bias", args.bias, kFloatTypes);
  schema.option("scoring", args.scoring, kScorings);
  schema.option("groups", args.groups);
  schema.option("top_groups", args.top_groups);
  schema.option("group_score", args.group_score, kGroupScores);
  schema.option("normalize", args.normalize);
  schema.option("scale", args.scale);
  const auto top_k = schema.computed_from_widths([](const Args& given) { return given.top_k; });
  schema.output("expert_ids", args.expert_ids, DType::int64,
                {schema.all_but_last_axis(args.logits), top_k});
  schema.output("expert_weights", args.expert_weights, DType::fp32,
                {schema.all_but_last_axis(args.logits), top_k});
  schema.check(check_route);
  schema.cost([](const Args& given) { return for_each_value(given.logits, 20); });
  schema.kernel(DeviceType::cpu, run_on_cpu, cpu_workspace);
  return schema.finish();
}

}  // namespace latentops::ops::route

void latentops::route(const RouteArgs& args, const Context& context) { run_builtin(args, context); }
