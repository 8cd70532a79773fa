#include "core/builtins.h"
#include "core/stages.h"
#include "ops/mla_layer/op.h"
#include "weights/matrix.h"

namespace latentops::ops::mla_layer {
namespace {

int64_t rows_of_a_head(const MlaEpilogArgs& args) {
  return args.kv_b.rows * weights::matrix_count(args.kv_b) / args.x.shape[1];
}

void check_epilog(const MlaEpilogArgs& args) {
  check_rank("x", args.x, 3, "[T, H, Dv]");
  const int64_t heads = args.x.shape[1];
  require(heads > 0, "x", "a head or more", args.x.shape);
  weights::check_head_weights("kv_b", args.kv_b, heads);
  weights::check_width(args.x, "kv_b", args.kv_b);
  weights::check_matrix("o", args.o);
  if (args.o.columns % heads != 0 || args.o.columns / heads > rows_of_a_head(args)) {
    refuse(ErrorKind::value, "o",
           text("an equal share of columns, at most ", rows_of_a_head(args), ", for each of ",
                heads, " heads"),
           text(args.o.columns, " columns"));
  }
}

void epilog_stages(const MlaEpilogArgs& args, Stages& stage) {
  const int64_t tokens = args.x.shape[0];
  const int64_t width = args.o.columns / args.x.shape[1];
  const Tensor values = stage.make(args.dtype, {tokens, args.x.shape[1], width});
  stage(HeadLinearArgs{.x = args.x,
                       .weight = args.kv_b,
                       .first_row = rows_of_a_head(args) - width,
                       .rows = width,
                       .activations = args.activations,
                       .out = values});
  stage(LinearArgs{.x = {values.data, args.dtype, {tokens, args.o.columns}},
                   .weight = args.o,
                   .activations = args.activations,
                   .out = args.out});
}

Cost epilog_cost(const MlaEpilogArgs& args) {
  Cost cost{.in_bf16 = args.dtype == DType::bf16};
  weights::add_cost(cost, args.kv_b, args.x.shape[0], args.o.columns);
  weights::add_cost(cost, args.o, args.x.shape[0], args.o.rows);
  return cost;
}

}  // namespace

Declaration declare_epilog() {
  using Args = MlaEpilogArgs;
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("x", args.x, kFloatTypes);
  weights::declare_weight(schema, "kv_b", args.kv_b);
  weights::declare_weight(schema, "o", args.o);
  schema.option("activations", args.activations, weights::kActivationChoices);
  schema.option("dtype", args.dtype, kFloatChoices);
  schema.output("out", args.out, &args.dtype,
                {schema.axis(args.x, 0),
                 schema.computed_from_widths([](const Args& given) { return given.o.rows; })});
  schema.check(check_epilog);
  schema.cost(epilog_cost);
  add_stages<epilog_stages>(schema);
  return schema.finish();
}

}  // namespace latentops::ops::mla_layer

void latentops::mla_epilog(const MlaEpilogArgs& args, const Context& context) {
  run_builtin(args, context);
}
