#include "ops/moe/op.h"

#include <algorithm>
#include <cmath>

#include "core/activation.h"
#include "core/builtins.h"
#include "core/walk.h"
#include "weights/reference.h"

namespace latentops::ops::moe {
namespace {

constexpr int64_t kMostTopK = 1024;

// NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): it is never given a temporary
const MoeArgs& as_moe(const MoeArgs& args) { return args; }
MoeArgs as_moe(const GatedMlpArgs& args) {
  return {.x = args.x,
          .gate_up = args.gate_up,
          .down = args.down,
          .activations = args.activations,
          .limit = args.limit,
          .out = args.out};
}

void check_mlp(const MoeArgs& args) {
  const auto check_one = args.expert_ids ? weights::check_weight : weights::check_matrix;
  check_one("gate_up", args.gate_up);
  check_one("down", args.down);
  weights::check_width(args.x, "gate_up", args.gate_up);
  require(args.gate_up.rows % 2 == 0, "gate_up",
          "an even number of rows: the gate's, then as many more", args.gate_up.rows);
  const Dims expected = {weights::matrix_count(args.gate_up), args.gate_up.columns,
                         args.gate_up.rows / 2};
  const Dims got = {weights::matrix_count(args.down), args.down.rows, args.down.columns};
  if (got != expected)
    refuse(ErrorKind::value, "down", text("[E, D, I] = ", expected, ", to match gate_up"),
           text(got));
  require(std::isnan(args.limit) || args.limit > 0, "limit", "a positive number, or none",
          args.limit);
}

void check_moe(const MoeArgs& args) {
  check_rank("x", args.x, 2, "[T, D]");
  check_mlp(args);
  check_rank("expert_ids", args.expert_ids, 2, "[T, k]");
  check_shape("expert_ids", args.expert_ids, {args.x.shape[0], top_k_of(args)});
  require(top_k_of(args) <= kMostTopK, "expert_ids", "at most 1024 for a token", top_k_of(args));
  check_shape("expert_weights", args.expert_weights, args.expert_ids.shape);
}

void check_expert_ids(const MoeArgs& args) {
  const int64_t experts = weights::matrix_count(args.gate_up);
  for_each_index(args.expert_ids, [&](int64_t id) {
    if (id >= experts)
      refuse(ErrorKind::index, "expert_ids", text("ids below ", experts), text(id));
  });
}

Row expert_of(const MoeArgs& args, int64_t expert, const Row& x) {
  const Row both = weights::product(weights::Matrices(args.gate_up), expert, 0, args.gate_up.rows,
                                    x, args.activations);
  const double limit = std::isnan(args.limit) ? kWideInfinity : args.limit;
  Row hidden(args.down.columns);
  for (size_t i = 0; i < hidden.size(); ++i)
    hidden[i] = activated(Activation::silu, std::min(both[i], limit)) *
                std::clamp(both[hidden.size() + i], -limit, limit);
  return weights::product(weights::Matrices(args.down), expert, 0, args.down.rows, hidden,
                          args.activations);
}

void moe_reference(const MoeArgs& args) {
  const int64_t top_k = top_k_of(args);
  for (int64_t token = 0; token < row_count(args.x); ++token) {
    Row total(args.down.rows);
    for (int64_t at = token * top_k; at < (token + 1) * top_k; ++at) {
      const int64_t expert = args.expert_ids ? read_index(args.expert_ids, at) : 0;
      if (expert < 0) continue;
      const Row result = expert_of(args, expert, read_row(args.x, token));
      const double weight = args.expert_ids ? read_value(args.expert_weights, at) : 1;
      for (size_t d = 0; d < total.size(); ++d) total[d] += weight * result[d];
    }
    write_row(args.out, token, total);
  }
}

// As if the tokens were spread over as many experts as they can be.
Cost moe_cost(const MoeArgs& args) {
  const int64_t pairs = weights::tokens_of(args.x) * top_k_of(args);
  const int64_t expert_bytes = weights::Matrices(args.gate_up).bytes(args.gate_up.rows) +
                               weights::Matrices(args.down).bytes(args.down.rows);
  return {.operations = 6 * static_cast<double>(pairs) *
                        static_cast<double>(args.down.rows * args.down.columns),
          .bytes =
              static_cast<double>(std::min(pairs, weights::matrix_count(args.down)) * expert_bytes +
                                  2 * args.x.elements() * size_of(args.x.dtype)),
          .in_bf16 = args.x.dtype == DType::bf16};
}

template <class Args>
void declare_weights(Schema<Args>& schema) {
  schema.input("x", schema.args.x, kFloatTypes);
  weights::declare_weight(schema, "gate_up", schema.args.gate_up);
  weights::declare_weight(schema, "down", schema.args.down);
}

template <class Args>
Declaration with_experts_kernels(Schema<Args>& schema) {
  schema.option("activations", schema.args.activations, weights::kActivationChoices);
  schema.option("limit", schema.args.limit);
  schema.output("out", schema.args.out, schema.args.x);
  schema.autocast(Autocast::low, schema.args.x);
  schema.cost([](const Args& args) { return moe_cost(as_moe(args)); });
  schema.reference([](const Args& args) { moe_reference(as_moe(args)); });
  schema.kernel(
      DeviceType::cpu,
      [](const Args& args, const Context& context) { run_on_cpu(as_moe(args), context); },
      [](const Args& args, const Context& context) {
        return cpu_workspace(as_moe(args), context);
      });
  return schema.finish();
}

}  // namespace

Declaration declare() {
  Schema<MoeArgs> schema;
  declare_weights(schema);
  schema.input("expert_ids", schema.args.expert_ids, kIndexTypes);
  schema.input("expert_weights", schema.args.expert_weights, kFloatTypes);
  schema.check(check_moe);
  schema.check_indices(check_expert_ids);
  return with_experts_kernels(schema);
}

Declaration declare_gated_mlp() {
  Schema<GatedMlpArgs> schema;
  declare_weights(schema);
  schema.check([](const GatedMlpArgs& args) { check_mlp(as_moe(args)); });
  return with_experts_kernels(schema);
}

}  // namespace latentops::ops::moe

void latentops::moe(const MoeArgs& args, const Context& context) { run_builtin(args, context); }
void latentops::gated_mlp(const GatedMlpArgs& args, const Context& context) {
  run_builtin(args, context);
}
