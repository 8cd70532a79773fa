#include "ops/indexer_cache_write/op.h"

#include "cache/checks.h"
#include "cache/fused_write.h"
#include "cache/index_keys.h"
#include "cache/reference.h"
#include "core/builtins.h"
#include "latentops/check.h"

namespace latentops::ops::indexer_cache_write {
namespace {

void check(const Args& args) {
  check_rank("k", args.k, 2, "[T, D]");
  check_token_count("k", args.k.shape[0]);
  check_width("k", args.k.shape[1]);
  check_index_keys(args.key_cache, args.k.shape[1]);
  check_shape("slots", args.slots, {args.k.shape[0]});
}

void check_indices(const Args& args) {
  const Dims& cache = args.key_cache.shape;
  check_index_range({"slots", args.slots}, cache[0] * cache[1], "slots");
}

void reference(const Args& args) {
  for (int64_t token = 0; token < args.k.shape[0]; ++token)
    write_slot(index_keys(args.key_cache), read_index(args.slots, token), read_row(args.k, token));
}

FusedWrite as_fused_write(const Args& args) {
  return {.batches = 1,
          .heads = 1,
          .length = args.k.shape[0],
          .normed = TokenRows::by_token(args.k),
          .index = &args.slots,
          .latent_part = index_keys(args.key_cache)};
}

}  // namespace

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.updated("key_cache", args.key_cache, kIndexKeyTypes);
  schema.input("k", args.k, kFloatTypes);
  schema.input("slots", args.slots, kIndexTypes);
  schema.check(check);
  schema.check_indices(check_indices);
  schema.reference(reference);
  add_fused_write_kernels<as_fused_write>(schema);
  return schema.finish();
}

}  // namespace latentops::ops::indexer_cache_write

void latentops::indexer_cache_write(const IndexerCacheWriteArgs& args, const Context& context) {
  run_builtin(args, context);
}
