#include "ops/compress/op.h"

#include "core/builtins.h"
#include "latentops/check.h"

namespace latentops::ops::compress {
namespace {

constexpr int64_t kMaxRatio = int64_t{1} << 16;

void check(const Args& args) {
  check_rank("values", args.values, 2, "[T, W]");
  const int64_t width = args.values.shape[1];
  check_token_count("values", args.values.shape[0]);
  check_width("values", width);
  require(!args.overlap || width % 2 == 0, "values", "an even width, as groups overlap", width);
  check_type("gates", args.gates, args.values.dtype);
  check_shape("gates", args.gates, args.values.shape);
  check_rank("bias", args.bias, 2, "[m, W]");
  check_type_or_fp32("bias", args.bias, args.values.dtype);
  check_shape("bias", args.bias, {ratio_of(args), width});
  require(ratio_of(args) >= 1 && ratio_of(args) <= kMaxRatio, "bias",
          text("1 to ", kMaxRatio, " rows, one for each token of a group"), ratio_of(args));
  check_rank("state", args.state, 3, "[pages, P, 2 * W]");
  check_shape("state", args.state, {args.state.shape[0], args.state.shape[1], 2 * width});
  check_paged_shapes({"values", args.values}, args.block_table, args.seq_lens, args.query_lens);
}

void check_indices(const Args& args) {
  const Sequences sequences = sequences_of(args);
  const CacheLayout state = state_of(args).layout;
  check_lengths(sequences);
  for_each_run(sequences, [&](const Run& run) {
    const auto [begin, end] = run.positions;
    if (begin < 0) {
      refuse(ErrorKind::value, "seq_lens",
             text("at least the ", end - begin, " tokens of this call"),
             text(end, " at position ", run.sequence));
    }
    // Earlier tokens are read only if this call completes their group.
    const KeyRange pooled = pooled_with(args, begin);
    const int64_t first = pooled.end <= end ? pooled.begin : begin;
    for (int64_t entry = first / state.page_size; entry * state.page_size < end; ++entry) {
      const bool is_read = first < begin && entry * state.page_size < begin;
      if (is_read || index_at(args.block_table, run.sequence, entry) >= 0)
        sequences.page_at(run.sequence, entry, state);  // It refuses a bad one.
    }
  });
}

}  // namespace

Sequences sequences_of(const Args& args) {
  return Sequences::paged(args.values.shape[0], args.block_table, args.seq_lens, args.query_lens,
                          args.state.shape[1], true);
}

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("values", args.values, kFloatTypes);
  schema.input("gates", args.gates, kFloatTypes);
  schema.input("bias", args.bias, kFloatTypes);
  schema.updated("state", args.state, kFp32Only);
  schema.input("block_table", args.block_table, kIndexTypes);
  schema.input("seq_lens", args.seq_lens, kIndexTypes);
  schema.optional_input("query_lens", args.query_lens, kIndexTypes);
  schema.option("overlap", args.overlap);
  schema.output("out", args.out, args.values,
                {schema.axis(args.values, 0), schema.computed_from_widths(entry_width)});
  schema.autocast(Autocast::activation, args.values, args.gates);
  schema.autocast(Autocast::weight, args.bias);
  schema.check(check);
  schema.check_indices(check_indices);
  schema.cost([](const Args& given) { return for_each_value(given.values, 6); });
  schema.reference(reference);
  schema.kernel(DeviceType::cpu, run_on_cpu, cpu_workspace);
  return schema.finish();
}

}  // namespace latentops::ops::compress

void latentops::compress(const CompressArgs& args, const Context& context) {
  run_builtin(args, context);
}
