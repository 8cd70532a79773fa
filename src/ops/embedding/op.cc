#include "ops/embedding/op.h"

#include "core/builtins.h"
#include "core/walk.h"
#include "weights/cpu/pack.h"
#include "weights/reference.h"

namespace latentops::ops::embedding {
namespace {

void check_embedding(const EmbeddingArgs& args) {
  check_rank("ids", args.ids, 1, "[T]");
  weights::check_matrix("weight", args.weight);
}

void check_ids(const EmbeddingArgs& args) {
  for_each_index(args.ids, [&](int64_t id) {
    if (id < 0 || id >= args.weight.rows)
      refuse(ErrorKind::index, "ids", text("one of the weight's ", args.weight.rows, " rows"),
             text(id));
  });
}

void embedding_reference(const EmbeddingArgs& args) {
  const weights::Matrices matrices(args.weight);
  for (int64_t i = 0; i < args.out.elements(); ++i) {
    const int64_t row = read_index(args.ids, i / matrices.columns);
    write_value(args.out, i, weights::value_at(matrices, 0, row, i % matrices.columns));
  }
}

}  // namespace

Declaration declare() {
  using Args = EmbeddingArgs;
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("ids", args.ids, kIndexTypes);
  weights::declare_weight(schema, "weight", args.weight);
  schema.option("dtype", args.dtype, kFloatChoices);
  schema.output("out", args.out, &args.dtype,
                {schema.axis(args.ids, 0), schema.computed_from_widths([](const Args& given) {
                   return given.weight.columns;
                 })});
  schema.check(check_embedding);
  schema.check_indices(check_ids);
  schema.cost([](const Args& given) {
    return Cost{.bytes = static_cast<double>(given.ids.shape[0] *
                                             weights::Matrices(given.weight).bytes(1))};
  });
  schema.reference(embedding_reference);
  schema.kernel(DeviceType::cpu, [](const Args& given, const Context& context) {
    weights::unpack_rows(given.weight, given.ids, given.out, context);
  });
  return schema.finish();
}

}  // namespace latentops::ops::embedding

void latentops::embedding(const EmbeddingArgs& args, const Context& context) {
  run_builtin(args, context);
}
