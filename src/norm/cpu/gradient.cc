// A set is gathered into fp32 buffers. Each worker sums the weights' gradients over its own sets,
// and those sums are then added in order.
#include "cpu/parallel.h"
#include "norm/cpu/kernels.h"
#include "norm/norm.h"
#include "rows/cpu/float_rows.h"

namespace latentops::cpu {
namespace {

struct GradientPlan {
  GradientPlan(const Norm& norm, int threads, Arena& arena)
      : sets(norm),
        pitch(padded_width(sets.width)),
        workers(workers_for(sets.count(), 8 * sets.size(), threads)),
        weight(arena.take<float>(pitch)),
        bias(arena.take<float>(pitch)),
        sums(arena.take<double>(2 * pitch * workers)) {}

  // Then a set's tables and sums are those of all columns.
  bool sets_are_rows() const { return sets.size() == sets.width && sets.groups == 1; }

  NormSets sets;
  int64_t pitch;
  int workers;
  float* weight;
  float* bias;
  double* sums;  // for each worker, the weight's and then the bias's
};

class GradientWorker {
 public:
  GradientWorker(const GradientPlan& plan, Arena& arena)
      : plan_(plan),
        sets_(plan.sets),
        pitch_(sets_.rows > 0 ? padded_width(sets_.size()) : 0),
        x_(arena.take<float>(pitch_)),
        grad_(arena.take<float>(pitch_)),
        tables_(arena.take<float>(plan.sets_are_rows() ? 0 : 2 * pitch_)),
        sums_(arena.take<double>(plan.sets_are_rows() ? 0 : 2 * pitch_)) {}

  void run(const Norm& norm, const Norm& grad, int64_t set, double* totals) const {
    read(norm.saved(), set, x_);
    read(grad.out, set, grad_);
    const auto kernel = kernels_for<NormKernels>().gradient(norm.activation);
    NormGradientJob job{x_,           grad_,        plan_.weight, plan_.bias,          sets_.size(),
                        norm.centres, norm.epsilon, totals,       totals + plan_.pitch};
    plan_.sets_are_rows() ? kernel(job)
                          : run_on_group(kernel, job, set % sets_.groups * sets_.span);
    if (grad.sum) {
      read(grad.sum, set, x_);
      for (int64_t i = 0; i < sets_.size(); ++i) grad_[i] += x_[i];
    }
    for (const Tensor* to : {&grad.x, &grad.residual}) {
      if (*to)
        for_each_pixel(*to, set, [&](const Tensor& part, std::byte* row, int64_t at) {
          write_floats(grad_ + at, part, row);
        });
    }
  }

 private:
  template <class Visit>
  void for_each_pixel(const Tensor& tensor, int64_t set, Visit visit) const {
    const int64_t first = set % sets_.groups * sets_.span;
    const Tensor part = tensor.slice(-1, first, first + sets_.span);
    RowWalk<1> walk({&part}, set / sets_.groups * sets_.pixels);
    for (int64_t at = 0; at < sets_.size(); at += sets_.span, walk.advance(1))
      visit(part, walk.row(0), at);
  }

  void read(const Tensor& tensor, int64_t set, float* to) const {
    for_each_pixel(tensor, set, [&](const Tensor& part, const std::byte* row, int64_t at) {
      read_floats(part, row, to + at);
    });
    std::fill(to + sets_.size(), to + pitch_, 0);
  }

  // The group's weights are repeated for each pixel, and its sums folded back.
  void run_on_group(NormKernel<NormGradientJob> kernel, const NormGradientJob& job,
                    int64_t first) const {
    std::fill_n(sums_, 2 * pitch_, 0);
    std::fill_n(tables_, 2 * pitch_, 0);
    const auto for_each_value = [&](auto visit) {
      for (int64_t at = 0; at < sets_.size(); at += sets_.span) {
        for (int64_t c = 0; c < sets_.span; ++c) visit(at + c, first + c);
      }
    };
    for_each_value([&](int64_t i, int64_t column) {
      tables_[i] = job.weight[column];
      tables_[pitch_ + i] = job.bias[column];
    });
    kernel({x_, grad_, tables_, tables_ + pitch_, job.size, job.centres, job.epsilon, sums_,
            sums_ + pitch_});
    for_each_value([&](int64_t i, int64_t column) {
      job.for_weight[column] += sums_[i];
      job.for_bias[column] += sums_[pitch_ + i];
    });
  }

  const GradientPlan& plan_;
  const NormSets& sets_;
  int64_t pitch_;
  float* x_;
  float* grad_;
  float* tables_;
  double* sums_;
};

}  // namespace

size_t norm_gradient_workspace(const Norm& norm, int threads) {
  Arena arena;
  const GradientPlan plan(norm, threads, arena);
  return arena.size() + plan.workers * bytes_of<GradientWorker>(plan);
}

void norm_gradient(const Norm& norm, const Norm& grad, const Context& context) {
  Arena arena(context.workspace);
  const GradientPlan plan(norm, context.threads, arena);
  const int64_t width = plan.sets.width;
  if (width == 0) return;
  fill_padded(norm.weight, 1, width, plan.weight);
  fill_padded(norm.bias, 0, width, plan.bias);
  std::fill_n(plan.sums, 2 * plan.pitch * plan.workers, 0);
  const size_t share = bytes_of<GradientWorker>(plan);
  parallel_for(context, plan.workers, plan.sets.count(),
               [&](int number, int64_t begin, int64_t end) {
                 Arena own = arena;
                 own.skip(number * share);
                 const GradientWorker worker(plan, own);
                 for (; begin < end; ++begin)
                   worker.run(norm, grad, begin, plan.sums + 2 * plan.pitch * number);
               });
  for (int64_t number = 1; number < plan.workers; ++number) {
    for (int64_t i = 0; i < 2 * plan.pitch; ++i)
      plan.sums[i] += plan.sums[2 * plan.pitch * number + i];
  }
  for (int64_t d = 0; d < width; ++d) {
    if (grad.weight) write_value(grad.weight, d, plan.sums[d]);
    if (grad.bias) write_value(grad.bias, d, plan.sums[plan.pitch + d]);
  }
}

}  // namespace latentops::cpu
