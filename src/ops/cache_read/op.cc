#include "ops/cache_read/op.h"

#include "cache/checks.h"
#include "cache/row_copy.h"
#include "core/builtins.h"
#include "latentops/check.h"

namespace latentops::ops::cache_read {
namespace {

int64_t latent_size(const Args& args) { return latent_width(args.cache); }
int64_t rope_size(const Args& args) { return rope_width(args.cache); }

void check(const Args& args) {
  check_cache(kCacheNames, args.cache);
  check_rank("slots", args.slots, 1, "[T]");
  check_token_count("slots", args.slots.shape[0]);
}

void check_indices(const Args& args) {
  check_index_range({"slots", args.slots}, slot_count(args.cache), "slots");
}

// The results are a cache of one page, with a slot for each token.
RowCopy as_copy(const Args& args) {
  const CacheParts source = parts_of(args.cache);
  const auto result = [&](int64_t width, const Tensor& tensor) {
    RowSource part = RowSource::of(with_axis(tensor, 1));
    part.type = args.dtype;  // The tensor is absent when only the workspace is asked for.
    part.width = width;
    return part;
  };
  return {
      .source = source,
      .source_slots = &args.slots,
      .target = {result(source.latent.width, args.latent), result(source.rope.width, args.rope)}};
}

}  // namespace

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  add_cache(schema, kCacheNames, args.cache, Role::input);
  schema.input("slots", args.slots, kIndexTypes);
  schema.option("dtype", args.dtype, kFloatChoices);
  const auto tokens = schema.axis(args.slots, 0);
  schema.output("latent", args.latent, &args.dtype,
                {tokens, schema.computed_from_widths(latent_size)});
  schema.output("rope", args.rope, &args.dtype, {tokens, schema.computed_from_widths(rope_size)});
  schema.check(check);
  schema.check_indices(check_indices);
  schema.reference(reference);
  add_row_copy_kernels<as_copy>(schema);
  return schema.finish();
}

}  // namespace latentops::ops::cache_read

void latentops::cache_read(const CacheReadArgs& args, const Context& context) {
  run_builtin(args, context);
}
