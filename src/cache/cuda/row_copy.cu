// Half a warp for each row.
#include "cache/row_copy.h"

#include "cuda/launch.h"
#include "rows/cuda/any_source.h"

namespace latentops::cuda {
namespace {

constexpr int kThreads = 128;

struct PartCopy {
  PartCopy(const RowSource& from, const RowSource& to, Reorder order)
      : source(from),
        target(to),
        reorder(order),
        may_keep_bytes(order == Reorder::none && share_a_format(from, to)) {}

  __device__ Octet read(const Source::Place& place, int column) const {
    if (reorder == Reorder::none) return AnySource(source).read(place, column);
    const int half = source.width / 2;
    return Octet::one_by_one([&](int i) {
      const int to = min(column + i, source.width - 1);
      const int from =
          reorder == Reorder::halves_to_pairs ? to / 2 + to % 2 * half : to % half * 2 + to / half;
      return source.read(place, from / kOctet * kOctet).pick(from % kOctet);
    });
  }

  // A negative `from` reads zeros, which need not be stored as zero bytes.
  __device__ void run(int64_t from, int64_t to) const {
    if (source.width == 0) return;
    const Source::Place read_at = from < 0 ? Source::Place{} : source.place(from);
    if (from >= 0 && may_keep_bytes && source.has_the_scales_of(target))
      return AnySource(source).copy_stored(read_at, target, target.place(to));
    AnySource(target).write_row(
        target.place(to), [&](int column) { return from < 0 ? Octet{} : read(read_at, column); });
  }

  Source source;
  Source target;
  Reorder reorder;
  bool may_keep_bytes;
};

struct Job {
  int64_t tokens;
  int64_t source_capacity;
  bool reads_by_token;
  Indices source_slots;
  Indices target_slots;
  PartCopy parts[2];
};

__global__ void __launch_bounds__(kThreads, 1) copy_parts(const __grid_constant__ Job job) {
  const int64_t token = thread_of_grid() / HalfWarp::kSize;
  if (token >= job.tokens) return;
  const PartCopy& latent = job.parts[0];
  int64_t from = job.source_slots.below(job.source_capacity, token);
  int64_t to = token;
  if (job.target_slots) {
    to = job.target_slots.below(latent.target.layout.capacity(), token);
    const bool is_source_bad = from < 0 && job.source_slots.unchecked(token) >= 0;
    if (to < 0 || is_source_bad) return;
  }
  if (job.reads_by_token && from >= 0) from = token;
  for (const PartCopy& part : job.parts) {
    if (from >= 0) part.source.prefetch_row(part.source.layout.row(from, 0));
  }
#pragma unroll 1
  for (const PartCopy& part : job.parts) part.run(from, to);
}

}  // namespace

void copy_rows(const RowCopy& copy, Queue& queue) {
  const int64_t tokens = copy.source_slots->shape[0];
  if (tokens == 0) return;
  const auto run = [&](const RowCopy& pass) {
    const Job job{
        tokens,
        copy.source.latent.layout.capacity(),
        pass.reads_by_token,
        {copy.source_slots, copy.target_slots != nullptr ? "source_slots" : "slots", queue},
        {pass.target_slots, "target_slots", queue},
        {{pass.source.latent, pass.target.latent, Reorder::none},
         {pass.source.rope, pass.target.rope, pass.reorder}}};
    launch(queue, copy_parts, {ceil_div(tokens, kThreads / HalfWarp::kSize), kThreads}, job);
  };
  if (!copy.is_in_place) return run(copy);
  Arena arena = queue.workspace(spare_bytes(copy));
  const auto [out, back] = by_way_of(arena, copy);
  run(out);
  run(back);
}

}  // namespace latentops::cuda
