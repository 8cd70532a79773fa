#include "ops/route/op.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "core/builtins.h"
#include "core/elements.h"
#include "latentops/loops.h"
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

// The numbers of the values, the largest first and NaN before all.
std::vector<int64_t> best_first(const Row& values) {
  std::vector<int64_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int64_t i) {
    return std::pair(std::isnan(values[i]), std::isnan(values[i]) ? 0 : values[i]);
  });
  return order;
}

Row scores_of(Row logits, RouterScoring scoring) {
  const double largest = std::ranges::max(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - largest);
  for (double& x : logits) {
    x = scoring == RouterScoring::softmax   ? std::exp(x - largest) / sum
        : scoring == RouterScoring::sigmoid ? 1 / (1 + std::exp(-x))
                                            : std::sqrt(x > 40 ? x : std::log1p(std::exp(x)));
  }
  return logits;
}

void route_reference(const RouteArgs& args) {
  const int64_t size = args.logits.shape[-1] / args.groups;
  for (int64_t token = 0; token < row_count(args.logits); ++token) {
    const Row scores = scores_of(read_row(args.logits, token), args.scoring);
    Row biased = scores;
    for (int64_t e = 0; args.bias && e < std::ssize(biased); ++e)
      biased[e] += read_value(args.bias, e);
    std::vector<int64_t> experts = best_first(biased);
    Row group_scores(args.groups);
    std::vector<int> summed(args.groups);
    for (const int64_t e : experts) {
      if (summed[e / size]++ < (args.group_score == GroupScore::top2 ? 2 : 1))
        group_scores[e / size] += biased[e];
    }
    const std::vector<int64_t> groups = best_first(group_scores);
    std::erase_if(experts, [&](int64_t e) {
      return std::ranges::find(groups, e / size) - groups.begin() >= args.top_groups;
    });
    double sum = 1e-20;
    for (int64_t j = 0; j < args.top_k; ++j) sum += scores[experts[j]];
    auto* const ids = reinterpret_cast<int64_t*>(RowWalk<1>({&args.expert_ids}, token).row(0));
    for (int64_t j = 0; j < args.top_k; ++j) {
      ids[j] = experts[j];
      write_value(args.expert_weights, token * args.top_k + j,
                  scores[experts[j]] * args.scale / (args.normalize ? sum : 1));
    }
  }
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
  schema.reference(route_reference);
  schema.kernel(DeviceType::cpu, run_on_cpu, cpu_workspace);
  return schema.finish();
}

}  // namespace latentops::ops::route

void latentops::route(const RouteArgs& args, const Context& context) { run_builtin(args, context); }
