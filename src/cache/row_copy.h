// Moves rows from one cache to another, converting them if need be. Reading is a spelling of this.
#pragma once

#include <cstddef>
#include <utility>

#include "cache/latent_cache.h"
#include "core/arena.h"
#include "cuda/queue.h"
#include "latentops/numbers.h"

namespace latentops {

struct RowCopy {
  CacheParts source{};
  const Tensor* source_slots = nullptr;
  CacheParts target{};
  const Tensor* target_slots = nullptr;  // null for 0, 1, and so on
  Reorder reorder = Reorder::none;
  // The target's rows are the source's, so they go by way of the workspace; see `by_way_of`.
  bool is_in_place = false;
  // The source holds token t's row in slot t. Its slots then only say which tokens read zeros.
  bool reads_by_token = false;
};

// A copy in place as two copies, so that every row is read before any is written. The first takes
// the rows' very bytes to spare ones in the arena, and the second converts them if need be.
inline std::pair<RowCopy, RowCopy> by_way_of(Arena& arena, const RowCopy& copy) {
  const int64_t tokens = copy.source_slots->shape[0];
  const auto one_page = [&](int64_t row_bytes) {
    const int64_t pitch = round_up(row_bytes, 16);
    return CacheLayout{
        .data = arena.take(tokens * pitch), .pages = 1, .page_size = tokens, .row_stride = pitch};
  };
  CacheParts spare = copy.source;
  for (RowSource* part : {&spare.latent, &spare.rope}) {
    part->layout = one_page(part->row_bytes());
    if (part->groups) part->groups.layout = one_page(part->scale_bytes());
  }
  return {{copy.source, copy.source_slots, spare},
          {spare, copy.source_slots, copy.target, copy.target_slots, copy.reorder, false, true}};
}

inline size_t spare_bytes(const RowCopy& copy) {
  if (!copy.is_in_place) return 0;
  Arena arena;
  by_way_of(arena, copy);
  return arena.size();
}

namespace cpu {
size_t row_copy_workspace(const RowCopy& copy, int threads);
void copy_rows(const RowCopy& copy, const Context& context);
}  // namespace cpu

namespace cuda {
void copy_rows(const RowCopy& copy, Queue& queue);
}

inline Cost cost_of(const RowCopy& copy) {
  const int64_t bytes = copy.source.latent.stored_bytes() + copy.source.rope.stored_bytes() +
                        copy.target.latent.stored_bytes() + copy.target.rope.stored_bytes();
  return {.bytes = static_cast<double>(bytes * copy.source_slots->elements())};
}

// Gives an operator the copy as its kernel on every back end.
template <auto kAsCopy, class Args>
void add_row_copy_kernels(Schema<Args>& schema) {
  schema.cost([](const Args& args) { return cost_of(kAsCopy(args)); });
  schema.kernel(
      DeviceType::cpu,
      [](const Args& args, const Context& context) { cpu::copy_rows(kAsCopy(args), context); },
      [](const Args& args, const Context& context) {
        return cpu::row_copy_workspace(kAsCopy(args), context.threads);
      });
#ifdef LATENTOPS_HAS_CUDA
  cuda::add_kernel(
      schema, [](const Args& args, cuda::Queue& queue) { cuda::copy_rows(kAsCopy(args), queue); },
      [](const Args& args) { return spare_bytes(kAsCopy(args)); });
#endif
}

}  // namespace latentops
