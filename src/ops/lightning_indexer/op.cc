#include "ops/lightning_indexer/op.h"

#include "cache/index_keys.h"
#include "core/builtins.h"
#include "latentops/check.h"

namespace latentops::ops::lightning_indexer {
namespace {

constexpr int64_t kMaxSlots = int64_t{1} << 31;

int64_t result_size(const Args& args) { return std::clamp<int64_t>(args.top_k, 0, kMaxTokens); }

void check(const Args& args) {
  check_rank("q", args.q, 3, "[T, H, D]");
  check_queries({"q", args.q});
  if (args.q.shape[1] == 0) refuse(ErrorKind::value, "q", "at least one head", "none");
  check_shape("weights", args.weights, {args.q.shape[0], args.q.shape[1]});
  check_index_keys(args.key_cache, args.q.shape[2]);
  check_paged_shapes({"q", args.q}, args.block_table, args.seq_lens, args.query_lens);
  if (args.top_k < 1 || args.top_k > kMaxTokens) {
    refuse(ErrorKind::value, "top_k", text("1 to ", kMaxTokens), text(args.top_k));
  }
  const int64_t slots = args.key_cache.shape[0] * args.key_cache.shape[1];
  if (args.return_slots && slots > kMaxSlots) {
    refuse(ErrorKind::value, "key_cache",
           text("at most ", kMaxSlots, " slots, to return them in int32"), text(slots));
  }
}

}  // namespace

Scoring scoring_of(const Args& args) {
  return {.sequences = Sequences::paged(args.q.shape[0], args.block_table, args.seq_lens,
                                        args.query_lens, args.key_cache.shape[1], args.causal),
          .heads = args.q.shape[1],
          .queries = {RowSource::of(args.q)},
          .keys = {index_keys(args.key_cache)}};
}

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("q", args.q, kFloatTypes);
  schema.input("weights", args.weights, kFloatTypes);
  schema.input("key_cache", args.key_cache, kIndexKeyTypes);
  schema.input("block_table", args.block_table, kIndexTypes);
  schema.input("seq_lens", args.seq_lens, kIndexTypes);
  schema.option("top_k", args.top_k);
  schema.optional_input("query_lens", args.query_lens, kIndexTypes);
  schema.option("causal", args.causal);
  schema.option("return_slots", args.return_slots);
  schema.output("out", args.out, DType::int32,
                {schema.axis(args.q, 0), schema.computed_from_widths(result_size)});
  schema.autocast(Autocast::low, args.q);
  schema.check(check);
  schema.check_indices([](const Args& given) { check_table(scoring_of(given)); });
  schema.bounds_in_kernel(args.block_table);
  schema.tile(key_tile(false));
  schema.cost([](const Args& given) {
    Cost cost = cost_of({.scoring = scoring_of(given)});
    cost.bytes += static_cast<double>(given.out.elements() * size_of(given.out.dtype));
    return cost;
  });
  schema.reference(reference);
  schema.kernel(DeviceType::cpu, run_on_cpu, cpu_workspace);
#ifdef LATENTOPS_HAS_CUDA
  cuda::add_kernel(schema, run_on_cuda, cuda_workspace);
#endif
  return schema.finish();
}

}  // namespace latentops::ops::lightning_indexer

void latentops::lightning_indexer(const LightningIndexerArgs& args, const Context& context) {
  run_builtin(args, context);
}
