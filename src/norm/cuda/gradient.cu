// A team takes a set, and keeps its statistics. The weights' gradients are then summed over strips
// of rows, and the strips in order, so that their bits repeat.
#include "norm/cuda/job.h"

namespace latentops::cuda {
namespace {

struct Scratch {
  Scratch(const NormSets& sets, Arena& arena)
      : strips(std::min<int64_t>(ceil_div(sets.rows, 32), 256)),
        statistics(arena.take<Statistics>(sets.count())),
        sums(arena.take<double2>(strips * sets.width)) {}

  int64_t strips;
  Statistics* statistics;
  double2* sums;  // the weight's and the bias's
};

struct Place {
  int64_t row;
  int column;
};

// A value as normalised, its weight, and the gradient before the activation.
struct Terms {
  float normal;
  float weight;
  float grad;
};

struct Job : NormJob {
  Scratch scratch;
  TensorRows x, grad, grad_sum, for_x, for_residual, for_weight, for_bias;

  __device__ static float at(const TensorRows& rows, Place place) {
    return rows.value(rows.starts.at(place.row), place.column);
  }
  __device__ static void set(const TensorRows& rows, Place place, double value) {
    if (rows) rows.set_value(rows.starts.at(place.row), place.column, static_cast<float>(value));
  }

  __device__ Terms terms(const Statistics& of, Place place) const {
    const float normal = of.normal(at(x, place));
    const float by = weight ? at(weight, {0, place.column}) : 1;
    const float plus = bias ? at(bias, {0, place.column}) : 0;
    return {normal, by, at(grad, place) * slope_at(activation, fmaf(normal, by, plus))};
  }
};

template <class Team>
__global__ void __launch_bounds__(kNormThreads, 1)
    norm_gradient_of_sets(const __grid_constant__ Job job) {
  const int64_t set = thread_of_grid() / Team::kSize;
  if (set >= job.sets.count()) return;
  const Division group = divide(set, job.sets.groups);
  const auto place_of = [&](int64_t i) {
    const Division pixel = divide(i, job.sets.span);
    return Place{group.quotient * job.sets.pixels + pixel.quotient,
                 static_cast<int>(group.remainder * job.sets.span + pixel.remainder)};
  };
  // The sums of a term, and of its product with another.
  const auto totals = [&](auto pair_at) {
    double2 sums{};
    for (int64_t i = Team::member(); i < job.sets.size(); i += Team::kSize) {
      const double2 pair = pair_at(place_of(i));
      sums = {sums.x + pair.x, sums.y + pair.x * pair.y};
    }
    sums.x = Team::sum(sums.x);
    return double2{sums.x, Team::sum(sums.y)};
  };
  const double pivot = job.centres ? Job::at(job.x, place_of(0)) : 0;
  const double2 moments = totals([&](Place place) {
    const double value = Job::at(job.x, place) - pivot;
    return double2{value, value};
  });
  const Statistics of = job.statistics(pivot, moments.x, moments.y);
  if (Team::member() == 0) job.scratch.statistics[set] = of;
  const double2 pulls = totals([&](Place place) {
    const Terms terms = job.terms(of, place);
    return double2{double{terms.grad} * terms.weight, terms.normal};
  });
  const auto size = static_cast<double>(job.sets.size());
  for (int64_t i = Team::member(); i < job.sets.size(); i += Team::kSize) {
    const Place place = place_of(i);
    const Terms terms = job.terms(of, place);
    const double pull = ((job.centres ? pulls.x : 0) + terms.normal * pulls.y) / size;
    const double for_x = (double{terms.grad} * terms.weight - pull) * of.factor +
                         (job.grad_sum ? Job::at(job.grad_sum, place) : 0);
    Job::set(job.for_x, place, for_x);
    Job::set(job.for_residual, place, for_x);
  }
}

__global__ void __launch_bounds__(kNormThreads, 1) sum_strips(const __grid_constant__ Job job) {
  if (thread_of_grid() >= job.scratch.strips * job.sets.width) return;
  const Division place = divide(thread_of_grid(), job.sets.width);
  const Statistics* const of =
      job.scratch.statistics + divide(place.remainder, job.sets.span).quotient;
  double2 sums{};
  for (int64_t row = place.quotient; row < job.sets.rows; row += job.scratch.strips) {
    const Terms terms = job.terms(of[divide(row, job.sets.pixels).quotient * job.sets.groups],
                                  {row, static_cast<int>(place.remainder)});
    sums = {sums.x + double{terms.grad} * terms.normal, sums.y + terms.grad};
  }
  job.scratch.sums[thread_of_grid()] = sums;
}

__global__ void __launch_bounds__(kNormThreads, 1) fold_strips(const __grid_constant__ Job job) {
  if (thread_of_grid() >= job.sets.width) return;
  double2 sums{};
  for (int64_t strip = 0; strip < job.scratch.strips; ++strip) {
    const double2 own = job.scratch.sums[strip * job.sets.width + thread_of_grid()];
    sums = {sums.x + own.x, sums.y + own.y};
  }
  Job::set(job.for_weight, {0, static_cast<int>(thread_of_grid())}, sums.x);
  Job::set(job.for_bias, {0, static_cast<int>(thread_of_grid())}, sums.y);
}

}  // namespace

size_t norm_gradient_workspace(const Norm& norm) {
  Arena arena;
  const Scratch scratch(NormSets(norm), arena);
  return arena.size();
}

void norm_gradient(const Norm& norm, const Norm& grad, Queue& queue) {
  Arena arena = queue.workspace(norm_gradient_workspace(norm));
  const NormSets sets(norm);
  const Job job{NormJob(norm),          {sets, arena},        rows_of(norm.saved()),
                rows_of(grad.out),      rows_of(grad.sum),    rows_of(grad.x),
                rows_of(grad.residual), rows_of(grad.weight), rows_of(grad.bias)};
  launch_teams(queue, norm_gradient_of_sets<HalfWarp>, norm_gradient_of_sets<BlockTeam>,
               sets.count(), sets.size(), job);
  if (!grad.weight && !grad.bias) return;
  launch_threads(queue, sum_strips, job.scratch.strips * sets.width, job);
  launch_threads(queue, fold_strips, sets.width, job);
}

}  // namespace latentops::cuda
