// Scalar code: it takes a thousandth of the time of the experts that it chooses. Scores are
// computed in float64 and rounded to fp32, so every instruction set chooses alike.
#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

#include "core/interrupt.h"
#include "cpu/parallel.h"
#include "ops/route/op.h"
#include "rows/cpu/float_rows.h"
#include "weights/matrix.h"

namespace latentops::ops::route {
namespace {

// A score and a number in one integer. The better is the larger: NaN first, as in torch.topk, and
// of equal scores the lower number.
using Ranked = uint64_t;

Ranked ranked(float score, int64_t number) {
  const auto bits = std::bit_cast<uint32_t>(score + 0.0F);  // The sum turns -0 into 0.
  const uint32_t order = std::isnan(score) ? UINT32_MAX : bits >> 31 != 0 ? ~bits : bits | 1U << 31;
  return uint64_t{order} << 32 | ~static_cast<uint32_t>(number);
}

int64_t number_of(Ranked entry) { return ~static_cast<uint32_t>(entry); }

void sort_best_first(Ranked* entries, int64_t count, int64_t wanted) {
  std::partial_sort(entries, entries + wanted, entries + count, std::greater{});
}

class Router {
 public:
  Router(const RouteArgs& args, Arena& arena)
      : args_(args),
        experts_(args.logits.shape[-1]),
        bias_(arena.take<float>(experts_)),
        scores_(arena.take<float>(experts_)),
        groups_(arena.take<Ranked>(args.groups)),
        candidates_(arena.take<Ranked>(experts_)) {}

  void run(int64_t begin, int64_t end, const InterruptCheck& interrupt) {
    std::fill_n(bias_, experts_, 0);
    if (args_.bias) cpu::fill_table(args_.bias, experts_, bias_);
    RowWalk<3> walk({&args_.logits, &args_.expert_ids, &args_.expert_weights}, begin);
    for (; begin < end; ++begin, walk.advance(1), interrupt()) {
      cpu::read_floats(args_.logits, walk.row(0), scores_);
      score();
      choose();
      write(reinterpret_cast<int64_t*>(walk.row(1)), reinterpret_cast<float*>(walk.row(2)));
    }
  }

 private:
  void score() const {
    const auto map = [&](auto function) {
      for (float& value : std::span(scores_, experts_))
        value = static_cast<float>(function(double{value}));
    };
    if (args_.scoring == RouterScoring::sigmoid)
      return map([](double x) { return 1 / (1 + std::exp(-x)); });
    if (args_.scoring == RouterScoring::sqrt_softplus)
      return map([](double x) {
        return std::sqrt(std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))));
      });
    const double largest = *std::max_element(scores_, scores_ + experts_);
    double sum = 0;
    map([&](double x) {
      const double power = std::exp(x - largest);
      sum += power;
      return power;
    });
    map([&](double power) { return power / sum; });
  }

  float biased(int64_t expert) const { return scores_[expert] + bias_[expert]; }

  // Lists a group's experts at `to`.
  void list(int64_t group, int64_t size, Ranked* to) const {
    for (int64_t i = 0; i < size; ++i) to[i] = ranked(biased(group * size + i), group * size + i);
  }

  // Leaves the chosen ones first among the candidates.
  void choose() const {
    const int64_t size = experts_ / args_.groups;
    const bool is_limited = args_.top_groups < args_.groups;
    const int64_t summed = args_.group_score == GroupScore::top2 ? std::min<int64_t>(size, 2) : 1;
    for (int64_t group = 0; is_limited && group < args_.groups; ++group) {
      list(group, size, candidates_);
      sort_best_first(candidates_, size, summed);
      groups_[group] = ranked(
          biased(number_of(candidates_[0])) + (summed == 2 ? biased(number_of(candidates_[1])) : 0),
          group);
    }
    if (is_limited) sort_best_first(groups_, args_.groups, args_.top_groups);
    for (int64_t i = 0; i < args_.top_groups; ++i)
      list(is_limited ? number_of(groups_[i]) : i, size, candidates_ + i * size);
    sort_best_first(candidates_, args_.top_groups * size, args_.top_k);
  }

  void write(int64_t* ids, float* weights) const {
    double sum = 1e-20;  // as transformers adds
    for (int64_t j = 0; j < args_.top_k; ++j) sum += scores_[ids[j] = number_of(candidates_[j])];
    const double factor = args_.normalize ? args_.scale / sum : args_.scale;
    for (int64_t j = 0; j < args_.top_k; ++j)
      weights[j] = static_cast<float>(scores_[number_of(candidates_[j])] * factor);
  }

  const RouteArgs& args_;
  int64_t experts_;
  float* bias_;
  float* scores_;
  Ranked* groups_;
  Ranked* candidates_;
};

int routers_for(const RouteArgs& args, const Context& context) {
  constexpr int64_t kLeastScores = 2048;  // about 20 us
  return workers_with(kLeastScores / args.logits.shape[-1], weights::tokens_of(args.logits),
                      context.threads);
}

}  // namespace

size_t cpu_workspace(const RouteArgs& args, const Context& context) {
  return routers_for(args, context) * cpu::bytes_of<Router>(args);
}

void run_on_cpu(const RouteArgs& args, const Context& context) {
  cpu::parallel_with<Router>(
      args, Arena(context.workspace), context, routers_for(args, context),
      weights::tokens_of(args.logits),
      [interrupt = InterruptCheck()](Router& router, int64_t begin, int64_t end) {
        router.run(begin, end, interrupt);
      });
}

}  // namespace latentops::ops::route
