#include "cache/cpu/row_copy.h"
#include "ops/cache_copy/op.h"

namespace latentops::ops::cache_copy {
namespace {

cpu::RowCopy as_copy(const Args& args) {
  return {parts_of(args.source), &args.source_slots, parts_of(args.target), &args.target_slots,
          args.reorder};
}

}  // namespace

size_t cpu_workspace(const Args& args, int threads) {
  return cpu::row_copy_workspace(as_copy(args), threads);
}

void run_on_cpu(const Args& args, const Context& context) {
  cpu::copy_rows(as_copy(args), context);
}

}  // namespace latentops::ops::cache_copy
