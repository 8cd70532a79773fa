#include "ops/linear/op.h"

#include "core/builtins.h"
#include "core/epilogue.h"
#include "ops/host_rules.h"
#include "weights/reference.h"

namespace latentops::ops::linear {
namespace {

Heads heads_of(const LinearArgs& args) {
  const weights::Epilogue epilogue{args.bias ? &args.bias : nullptr,
                                   args.residual ? &args.residual : nullptr, args.nonlinearity};
  return {args.x, args.weight, epilogue, args.activations, args.out, false, 0, args.weight.rows};
}

Heads heads_of(const HeadLinearArgs& args) {
  return {args.x, args.weight, {}, args.activations, args.out, true, args.first_row, args.rows};
}

void check_linear(const LinearArgs& args) {
  weights::check_matrix_in_either_order("weight", args.weight);
  weights::check_width(args.x, "weight", args.weight);
  Dims shape = args.x.shape;
  shape[args.x.rank() - 1] = args.weight.rows;
  check_residual(args.residual, args.x.dtype, shape);
  if (!args.bias) return;
  check_type_or_fp32("bias", args.bias, args.x.dtype);
  check_shape("bias", args.bias, {args.weight.rows});
}

// With more tokens than fill one AMX tile, torch's own kernels for that unit are the safer choice.
std::string why_the_host_is_faster(const LinearArgs& args, const Site& /*site*/) {
  constexpr int64_t kTileTokens = 16;
  const bool is_for_the_unit =
      args.weight.format == WeightFormat::plain && weights::tokens_of(args.x) > kTileTokens;
  return is_for_the_unit && host_has_matrix_unit_for(args.x) ? kHostHasMatrixUnit : "";
}

void check_head_linear(const HeadLinearArgs& args) {
  require(args.x.rank() >= 2 && args.x.shape[-2] > 0, "x",
          "shape [..., H, width], with a head or more", args.x.shape);
  const int64_t heads = args.x.shape[-2];
  weights::check_head_weights("weight", args.weight, heads);
  const int64_t matrices = weights::matrix_count(args.weight);
  const int64_t all = matrices == 1 ? args.weight.rows / heads : args.weight.rows;
  if (args.first_row < 0 || args.first_row > all)
    refuse(ErrorKind::value, "first_row", text("0 to ", all, ", the rows of a head"),
           text(args.first_row));
  if (args.rows < 0 || args.rows > all - args.first_row) {
    refuse(ErrorKind::value, args.transposed ? "x's width, or rows" : "rows",
           text("0 to ", all - args.first_row, ", which a head has from first_row on"),
           text(args.rows));
  }
  if (!args.transposed) return weights::check_width(args.x, "weight", args.weight);
  if (args.x.shape[-1] != args.rows)
    refuse(ErrorKind::value, "x", text("a last axis of ", args.rows, ", as `rows` says"),
           text("shape ", args.x.shape));
  require(args.activations != Activations::int8, "activations",
          R"("auto" or "exact", as it is transposed)", R"("int8")");
}

void reference_of(const Heads& heads, bool transposed) {
  const weights::Matrices matrices(heads.weight);
  const auto& [bias, residual, nonlinearity] = heads.epilogue;
  for (int64_t row = 0; row < row_count(heads.out); ++row) {
    const int64_t matrix = heads.matrix_of(row % heads.count());
    const int64_t first = heads.first_row_of(row % heads.count());
    const Row x = read_row(heads.x, row);
    Row result = transposed
                     ? Row(matrices.columns)
                     : weights::product(matrices, matrix, first, heads.rows, x, heads.activations);
    const Row added = residual != nullptr ? read_row(*residual, row) : Row(result.size());
    for (int64_t i = 0; i < std::ssize(result); ++i) {
      for (int64_t n = 0; transposed && n < heads.rows; ++n)
        result[i] += x[n] * weights::value_at(matrices, matrix, first + n, i);
      if (bias != nullptr) result[i] += read_value(*bias, i);
      result[i] = activated(nonlinearity, result[i] + added[i]);
    }
    write_row(heads.out, row, result);
  }
}

template <class Args>
Cost cost_of(const Args& args) {
  const Heads heads = heads_of(args);
  const weights::Matrices matrices(args.weight);
  const int64_t values =
      args.x.elements() + args.out.elements() * (heads.epilogue.residual != nullptr ? 2 : 1);
  return {.operations = 2 * static_cast<double>(weights::tokens_of(args.x)) *
                        static_cast<double>(heads.rows * matrices.columns),
          .bytes = static_cast<double>(heads.count() * matrices.bytes(heads.rows) +
                                       values * size_of(args.x.dtype)),
          .in_bf16 = args.x.dtype == DType::bf16};
}

}  // namespace

Declaration declare() {
  using Args = LinearArgs;
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("x", args.x, kFloatTypes);
  weights::declare_weight(schema, "weight", args.weight);
  // A matrix that is mapped from a safetensors file may start at any byte, as GPT-2's do.
  schema.reads_at_any_address(args.weight.data);
  schema.optional_input("bias", args.bias, kFloatTypes);
  schema.option("activations", args.activations, weights::kActivationChoices);
  declare_epilogue(schema);
  schema.output("out", args.out, args.x,
                {schema.all_but_last_axis(args.x),
                 schema.computed_from_widths([](const Args& given) { return given.weight.rows; })});
  schema.autocast(Autocast::low, args.x);
  schema.autocast(Autocast::weight, args.bias);
  schema.check(check_linear);
  schema.declines(why_the_host_is_faster);
  schema.cost(cost_of<Args>);
  schema.reference([](const Args& given) { reference_of(heads_of(given), false); });
  schema.kernel(
      DeviceType::cpu,
      [](const Args& given, const Context& context) { run_on_cpu(heads_of(given), context); },
      [](const Args& given, const Context& context) {
        return cpu_workspace(heads_of(given), context);
      });
  return schema.finish();
}

Declaration declare_for_heads() {
  using Args = HeadLinearArgs;
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("x", args.x, kFloatTypes);
  weights::declare_weight(schema, "weight", args.weight);
  schema.option("first_row", args.first_row);
  schema.option("rows", args.rows);
  schema.option("transposed", args.transposed);
  schema.option("activations", args.activations, weights::kActivationChoices);
  const auto width = [](const Args& given) {
    return given.transposed ? given.weight.columns : given.rows;
  };
  schema.output("out", args.out, args.x,
                {schema.all_but_last_axis(args.x), schema.computed_from_widths(width)});
  schema.autocast(Autocast::low, args.x);
  schema.check(check_head_linear);
  schema.cost(cost_of<Args>);
  schema.reference([](const Args& given) { reference_of(heads_of(given), given.transposed); });
  schema.kernel(
      DeviceType::cpu,
      [](const Args& given, const Context& context) {
        (given.transposed ? run_transposed : run_on_cpu)(heads_of(given), context);
      },
      [](const Args& given, const Context& context) {
        return (given.transposed ? transposed_workspace : cpu_workspace)(heads_of(given), context);
      });
  return schema.finish();
}

}  // namespace latentops::ops::linear

void latentops::linear(const LinearArgs& args, const Context& context) {
  run_builtin(args, context);
}
void latentops::head_linear(const HeadLinearArgs& args, const Context& context) {
  run_builtin(args, context);
}
