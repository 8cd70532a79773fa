#include "cache/cpu/row_copy.h"
#include "ops/cache_read/op.h"

namespace latentops::ops::cache_read {
namespace {

// The results are a cache of one page, with a slot for each token.
cpu::RowCopy as_copy(const Args& args) {
  const CacheParts source = parts_of(args.cache);
  const auto result = [&](int64_t width, const Tensor& tensor) {
    CachePart part = CachePart::of(with_axis(tensor, 1));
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

size_t cpu_workspace(const Args& args, int threads) {
  return cpu::row_copy_workspace(as_copy(args), threads);
}

void run_on_cpu(const Args& args, const Context& context) {
  cpu::copy_rows(as_copy(args), context);
}

}  // namespace latentops::ops::cache_read
