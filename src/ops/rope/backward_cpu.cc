#include <algorithm>
#include <span>

#include "cpu/parallel.h"
#include "ops/rope/op.h"
#include "rows/cpu/float_rows.h"

namespace latentops::ops::rope {
namespace {

struct Buffers {
  Buffers(int64_t width, Arena& arena)
      : grad(arena.take<float>(width)),
        first(arena.take<float>(width)),
        second(arena.take<float>(width)),
        result(arena.take<float>(width)),
        sum(arena.take<double>(width)) {}

  float* grad;
  float* first;
  float* second;
  float* result;
  double* sum;
};

int workers_for(const Args& args, const Context& context) {
  return cpu::workers_for(row_count(args.x), 2 * args.x.shape[-1] * size_of(args.x.dtype),
                          context.threads);
}

// With the style as a constant, the compiler can vectorise the loop.
template <class Visit>
void for_each_pair(RopeStyle style, int64_t width, Visit visit) {
  const auto loop = [&]<RopeStyle kStyle> {
    for (int64_t i = 0; i < width / 2; ++i) visit(pair_of(kStyle, 0, i, width / 2));
  };
  if (style == RopeStyle::pairs) return loop.template operator()<RopeStyle::pairs>();
  if (style == RopeStyle::halves) return loop.template operator()<RopeStyle::halves>();
  loop.template operator()<RopeStyle::pairs_to_halves>();
}

void turn_back(const Args& args, const Args& grad, const Buffers& own, int64_t begin, int64_t end) {
  const float* const g = own.grad;
  const float* const cos = own.first;
  const float* const sin = own.second;
  // In a table's place, the walk follows the positions.
  const Tensor positions = positions_as_rows(args);
  const auto walked = [&](const Tensor& angles) { return positions ? &positions : &angles; };
  const auto read_angles = [&](const Tensor& angles, const std::byte* at, float* to) {
    if (positions) {
      at = static_cast<const std::byte*>(angles.data) +
           cpu::index_from(positions.dtype, at) * byte_stride(angles, -2);
    }
    cpu::read_floats(angles, at, to);
  };
  for (RowWalk<4> walk({&grad.x, &grad.out, walked(args.cos), walked(args.sin)}, begin);
       begin < end; ++begin, walk.advance(1)) {
    cpu::read_floats(grad.out, walk.row(1), own.grad);
    read_angles(args.cos, walk.row(2), own.first);
    read_angles(args.sin, walk.row(3), own.second);
    for_each_pair(args.rope, args.x.shape[-1], [=, to = own.result](Pair at) {
      to[at.a] = g[at.p] * cos[at.p] + g[at.q] * sin[at.q];
      to[at.b] = g[at.q] * cos[at.q] - g[at.p] * sin[at.p];
    });
    cpu::write_floats(own.result, grad.x, walk.row(0));
  }
}

// An entry of `positions`. In sorted order, the runs that add to one row of a table are neighbours,
// and are summed in the same order on any number of threads.
struct Entry {
  int64_t position;
  int64_t run;

  auto operator<=>(const Entry&) const = default;
};

std::span<Entry> take_entries(const Args& args, Arena& arena) {
  const int64_t count = args.positions ? args.positions.elements() : 0;
  auto* const entries = arena.take<Entry>(count);
  return {entries, entries == nullptr ? 0 : static_cast<size_t>(count)};
}

void sort_entries(const Tensor& positions, std::span<Entry> entries) {
  int64_t run = 0;
  for_each_index(positions, [&](int64_t position) {
    entries[run] = {position, run};
    ++run;
  });
  std::ranges::sort(entries);
}

// Adds the run at `from` to own.sum, and walks past it.
void add_run(const AngleGradient& job, RopeStyle style, const Buffers& own, RowWalk<2>& from) {
  const float* const g = own.grad;
  const float* const x = own.first;
  for (int64_t i = 0; i < job.repeats; ++i, from.advance(1)) {
    cpu::read_floats(job.x, from.row(0), own.first);
    cpu::read_floats(job.grad, from.row(1), own.grad);
    for_each_pair(style, job.out.shape[-1], [=, sum = own.sum, is_sin = job.is_sin](Pair at) {
      sum[at.p] += double{g[at.p]} * (is_sin ? -x[at.b] : x[at.a]);
      sum[at.q] += double{g[at.q]} * (is_sin ? x[at.a] : x[at.b]);
    });
  }
}

void sum_rows(const AngleGradient& job, RopeStyle style, std::span<const Entry> entries,
              const Buffers& own, int64_t begin, int64_t end) {
  const int64_t width = job.out.shape[-1];
  const auto walk_from = [&](int64_t run) {
    return RowWalk<2>({&job.x, &job.grad}, run * job.repeats);
  };
  RowWalk<2> from = walk_from(job.positions ? 0 : begin);
  for (RowWalk<1> to({&job.out}, begin); begin < end; ++begin, to.advance(1)) {
    std::fill_n(own.sum, width, 0);
    if (job.positions) {
      for (const Entry& entry : std::ranges::equal_range(entries, begin, {}, &Entry::position)) {
        from = walk_from(entry.run);
        add_run(job, style, own, from);
      }
    } else {
      add_run(job, style, own, from);
    }
    std::transform(own.sum, own.sum + width, own.result,
                   [](double sum) { return static_cast<float>(sum); });
    cpu::write_floats(own.result, job.out, to.row(0));
  }
}

}  // namespace

size_t backward_cpu_workspace(const Args& args, const Context& context) {
  Arena arena;
  take_entries(args, arena);
  return arena.size() + workers_for(args, context) * cpu::bytes_of<Buffers>(args.x.shape[-1]);
}

void backward_on_cpu(const Args& args, const Args& grad, const Context& context) {
  Arena arena(context.workspace);
  const std::span<Entry> entries = take_entries(args, arena);
  const auto in_parallel = [&](const Tensor& out, auto body) {
    cpu::parallel_with<Buffers>(args.x.shape[-1], arena, context, workers_for(args, context),
                                row_count(out), body);
  };
  if (grad.x) in_parallel(grad.x, [&](auto... share) { turn_back(args, grad, share...); });
  if (args.positions && (grad.cos || grad.sin)) sort_entries(args.positions, entries);
  for (const AngleGradient& job : angle_gradients(args, grad))
    in_parallel(job.out, [&](auto... share) { sum_rows(job, args.rope, entries, share...); });
}

}  // namespace latentops::ops::rope
