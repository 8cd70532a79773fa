// A team takes a row. An image takes three kernels: for its channels' sums over strips of pixels,
// for its groups' statistics, and to write.
#include "norm/cuda/job.h"

namespace latentops::cuda {
namespace {

struct Scratch {
  Scratch(const Norm& norm, const NormSets& sets, Arena& arena)
      : strips(norm.groups > 0 ? std::min<int64_t>(ceil_div(sets.pixels, 16), 1024) : 0),
        sums(arena.take<double2>(sets.images * strips * sets.width)),
        statistics(arena.take<Statistics>(norm.groups > 0 ? sets.count() : 0)) {}

  int64_t strips;
  double2* sums;  // about each channel's first pixel
  Statistics* statistics;
};

struct Job : NormJob {
  Scratch scratch;
  int64_t octets;  // in a row
  TensorRows x, residual, out, sum;
};

template <class Team>
__global__ void __launch_bounds__(kNormThreads, 1) norm_of_rows(const __grid_constant__ Job job) {
  const int64_t row = thread_of_grid() / Team::kSize;
  if (row >= job.sets.rows) return;
  const std::byte* const x = job.x.starts.at(row);
  const auto values_at = [&](int column) {
    const Octet values = job.x.load(x, column);
    return job.residual ? values + job.residual.load(job.residual.starts.at(row), column) : values;
  };
  const double pivot = job.centres ? job.x.value(x, 0) : 0;
  double sum = 0;
  double squares = 0;
  for (int column = kOctet * Team::member(); column < job.x.width; column += kOctet * Team::kSize) {
    const Octet values = values_at(column);
    if (job.sum) job.sum.store(job.sum.starts.at(row), column, values);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const double value = column + i < job.x.width ? values[i] - pivot : 0;
      sum += value;
      squares += value * value;
    }
  }
  sum = Team::sum(sum);
  const Statistics of = job.statistics(pivot, sum, Team::sum(squares));
  for (int column = kOctet * Team::member(); column < job.x.width; column += kOctet * Team::kSize) {
    const Octet values = values_at(column);
    job.out.store(job.out.starts.at(row), column,
                  job.finished(Octet::of([&](int i) { return of.normal(values[i]); }), column));
  }
}

// A thread for each octet of channels, in each strip of each image.
__global__ void __launch_bounds__(kNormThreads, 1) sum_channels(const __grid_constant__ Job job) {
  const Division place = divide(thread_of_grid(), job.octets);
  const Division strip = divide(place.quotient, job.scratch.strips);
  if (strip.quotient >= job.sets.images) return;
  const int column = kOctet * static_cast<int>(place.remainder);
  const auto pixel_at = [&](int64_t pixel) {
    return job.x.load(job.x.starts.at(strip.quotient * job.sets.pixels + pixel), column);
  };
  const Octet pivots = pixel_at(0);
  double2 sums[kOctet] = {};
  for (int64_t pixel = strip.remainder; pixel < job.sets.pixels; pixel += job.scratch.strips) {
    const Octet values = pixel_at(pixel);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const double value = double{values[i]} - pivots[i];
      sums[i] = {sums[i].x + value, sums[i].y + value * value};
    }
  }
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (column + i < job.x.width)
      job.scratch.sums[place.quotient * job.x.width + column + i] = sums[i];
  }
}

// A warp for each set.
__global__ void __launch_bounds__(kNormThreads, 1) fold_groups(const __grid_constant__ Job job) {
  const int64_t set = thread_of_grid() / kLanes;
  if (set >= job.sets.count()) return;
  const Division place = divide(set, job.sets.groups);
  const std::byte* const pivots = job.x.starts.at(place.quotient * job.sets.pixels);
  const auto first = static_cast<int>(place.remainder * job.sets.span);
  const double origin = job.x.value(pivots, first);
  double sum = 0;
  double squares = 0;
  for (int64_t i = lane(); i < job.scratch.strips * job.sets.span; i += kLanes) {
    const Division part = divide(i, job.sets.span);
    const int column = first + static_cast<int>(part.remainder);
    const double2 own =
        job.scratch
            .sums[(place.quotient * job.scratch.strips + part.quotient) * job.x.width + column];
    const double shift = job.x.value(pivots, column) - origin;
    const double moved = own.x + shift * static_cast<double>(ceil_div(
                                             job.sets.pixels - part.quotient, job.scratch.strips));
    sum += moved;
    squares += own.y + shift * (own.x + moved);
  }
  sum = sum_of_lanes(sum);
  const Statistics of = job.statistics(origin, sum, sum_of_lanes(squares));
  if (lane() == 0) job.scratch.statistics[set] = of;
}

// A thread for each octet.
__global__ void __launch_bounds__(kNormThreads, 1) norm_of_groups(const __grid_constant__ Job job) {
  const Division place = divide(thread_of_grid(), job.octets);
  if (place.quotient >= job.sets.rows) return;
  const int column = kOctet * static_cast<int>(place.remainder);
  const Statistics* const of =
      job.scratch.statistics + divide(place.quotient, job.sets.pixels).quotient * job.sets.groups;
  const Octet values = job.x.load(job.x.starts.at(place.quotient), column);
  const Octet normal = Octet::of([&](int i) {
    return of[min(column + i, job.x.width - 1) / static_cast<int>(job.sets.span)].normal(values[i]);
  });
  job.out.store(job.out.starts.at(place.quotient), column, job.finished(normal, column));
}

}  // namespace

size_t norm_workspace(const Norm& norm) {
  if (norm.groups == 0 || norm.x.elements() == 0) return 0;
  Arena arena;
  const Scratch scratch(norm, NormSets(norm), arena);
  return arena.size();
}

void normalise(const Norm& norm, Queue& queue) {
  if (norm.x.elements() == 0) return;
  Arena arena = queue.workspace(norm_workspace(norm));
  const NormSets sets(norm);
  const Job job{NormJob(norm),    {norm, sets, arena},    ceil_div(sets.width, kOctet),
                rows_of(norm.x),  rows_of(norm.residual), rows_of(norm.out),
                rows_of(norm.sum)};
  if (norm.groups == 0)
    return launch_teams(queue, norm_of_rows<HalfWarp>, norm_of_rows<BlockTeam>, sets.rows,
                        sets.width, job);
  launch_threads(queue, sum_channels, sets.images * job.scratch.strips * job.octets, job);
  launch_threads(queue, fold_groups, sets.count() * kLanes, job);
  launch_threads(queue, norm_of_groups, sets.rows * job.octets, job);
}

}  // namespace latentops::cuda
