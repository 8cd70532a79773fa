#include <algorithm>

#include "core/interrupt.h"
#include "cpu/parallel.h"
#include "ops/compress/op.h"
#include "ops/compress/pool.h"
#include "rows/cpu/float_rows.h"

namespace latentops::ops::compress {
namespace {

std::byte* row_at(const Tensor& rows, int64_t row, int64_t column = 0) {
  return static_cast<std::byte*>(rows.data) + row * byte_stride(rows, -2) +
         column * byte_stride(rows, -1);
}

// One thread's buffers.
class Pooler {
 public:
  Pooler(const Args& args, Arena& arena)
      : args_(args), state_(state_of(args).layout), width_(entry_width(args)) {
    job_.width = cpu::padded_width(width_);
    for (float** row : rows()) *row = arena.take<float>(job_.width);
  }

  // Writes the results of the call's tokens [begin, end).
  void write_entries(int64_t begin, int64_t end, InterruptCheck check_interrupt) {
    for (float** row : rows()) std::fill_n(*row, job_.width, 0);  // for the padding
    for_each_run(sequences_of(args_), [&](const Run& run) {
      const int64_t last = std::min(end, run.first_token + run.positions.size());
      for (int64_t token = std::max(begin, run.first_token); token < last; ++token) {
        const int64_t position = run.positions.begin + token - run.first_token;
        std::fill_n(job_.total, job_.width, 0);
        if ((position + 1) % ratio_of(args_) == 0) {
          check_interrupt();
          pool(run, pooled_with(args_, position));
        }
        cpu::write_floats(job_.total, args_.out, row_at(args_.out, token));
      }
    });
  }

 private:
  std::array<float**, 6> rows() {
    return {&job_.values, &job_.gates, &job_.bias, &job_.largest, &job_.weights, &job_.total};
  }

  void pool(const Run& run, KeyRange pooled) const {
    const auto& kernels = cpu::kernels_for<cpu::PoolKernels>();
    const int64_t inputs = args_.values.shape[1];
    std::fill_n(job_.largest, job_.width, -kInfinity);
    std::fill_n(job_.weights, job_.width, 0);
    for (const bool is_adding : {false, true}) {
      for (int64_t position = pooled.begin; position < pooled.end; ++position) {
        // The group's own tokens give their last columns, and the previous group's their first.
        const int64_t column = pooled.end - position <= ratio_of(args_) ? inputs - width_ : 0;
        const auto read = [&](const Tensor& input, int64_t start_in_state, float* to) {
          if (position >= run.positions.begin) {
            const int64_t token = run.first_token + position - run.positions.begin;
            return cpu::read_floats(input, row_at(input, token, column), width_, to);
          }
          const std::byte* const kept = state_.row(kept_slot(args_, run.sequence, position), 0);
          std::copy_n(reinterpret_cast<const float*>(kept) + start_in_state + column, width_, to);
        };
        read(args_.gates, inputs, job_.gates);
        cpu::read_floats(args_.bias, row_at(args_.bias, position % ratio_of(args_), column), width_,
                         job_.bias);
        if (is_adding) read(args_.values, 0, job_.values);
        (is_adding ? kernels.add_token : kernels.raise_largest)(job_);
      }
    }
    for (int64_t d = 0; d < width_; ++d) job_.total[d] /= job_.weights[d];
  }

  const Args& args_;
  CacheLayout state_;
  int64_t width_;
  cpu::PoolJob job_;
};

int workers_for(const Args& args, int threads) {
  const Dims& shape = args.values.shape;
  return cpu::workers_for(shape[0], 2 * shape[1] * size_of(args.values.dtype), threads);
}

// In order, so that the last token with a slot wins.
void keep_tokens(const Args& args) {
  const CacheLayout state = state_of(args).layout;
  const int64_t width = args.values.shape[1];
  for_each_run(sequences_of(args), [&](const Run& run) {
    for (int64_t i = 0; i < run.positions.size(); ++i) {
      const int64_t slot = kept_slot(args, run.sequence, run.positions.begin + i);
      if (slot < 0) continue;
      auto* const row = reinterpret_cast<float*>(state.row(slot, 0));
      cpu::read_floats(args.values, row_at(args.values, run.first_token + i), width, row);
      cpu::read_floats(args.gates, row_at(args.gates, run.first_token + i), width, row + width);
    }
  });
}

}  // namespace

size_t cpu_workspace(const Args& args, const Context& context) {
  return workers_for(args, context.threads) * cpu::bytes_of<Pooler>(args);
}

void run_on_cpu(const Args& args, const Context& context) {
  const InterruptCheck check_interrupt;
  cpu::parallel_with<Pooler>(args, Arena(context.workspace), context,
                             workers_for(args, context.threads), args.values.shape[0],
                             [&](Pooler& pooler, int64_t begin, int64_t end) {
                               pooler.write_entries(begin, end, check_interrupt);
                             });
  // Only now, as a table may give this call's tokens the rows of those that it has read.
  keep_tokens(args);
}

}  // namespace latentops::ops::compress
