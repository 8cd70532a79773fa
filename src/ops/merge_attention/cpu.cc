#include "core/interrupt.h"
#include "cpu/parallel.h"
#include "ops/merge_attention/op.h"
#include "rows/cpu/decoder.h"

namespace latentops::ops::merge_attention {
namespace {

// One thread's buffers. Pages of `outs` are the parts, and its rows the tokens.
class Merger {
 public:
  Merger(const Args& args, Arena& arena)
      : args_(args),
        outs_(RowSource::of(args.outs)),
        pitch_(cpu::decoded_pitch(outs_.width)),
        reader_(outs_, 1, arena),
        shares_(arena.take<double>(outs_.layout.pages)),
        part_(arena.take<float>(pitch_)),
        sum_(arena.take<float>(pitch_)) {}

  void merge(int64_t begin, int64_t end, InterruptCheck check_interrupt) {
    const CacheLayout out = CacheLayout::nd(args_.out);
    const cpu::StoreRows store = cpu::kernels_for<cpu::RowKernels>().store({.to = args_.out.dtype});
    reader_.prepare(DType::fp32);
    cpu::StoreJob job;
    job.x = cpu::fp32_rows(sum_, pitch_);
    job.width = outs_.width;
    for (int64_t row = begin; row < end; ++row) {
      const int64_t token = row / args_.outs.shape[2];
      const int64_t head = row % args_.outs.shape[2];
      if (head == 0) check_interrupt();
      find_shares(token, head);
      add_parts(token, head);
      job.to[0] = out.row(0, token, head);
      store(job, 0, 1);
    }
  }

 private:
  void find_shares(int64_t token, int64_t head) {
    const Dims& strides = args_.lses.strides;
    for (int64_t part = 0; part < outs_.layout.pages; ++part) {
      shares_[part] = static_cast<const float*>(
          args_.lses.data)[part * strides[0] + token * strides[1] + head * strides[2]];
    }
    static_cast<float*>(
        args_.lse.data)[token * args_.lse.strides[0] + head * args_.lse.strides[1]] =
        static_cast<float>(
            to_shares(std::span(shares_, outs_.layout.pages), Sinks::of(args_.sinks), head));
  }

  // A part with no share may hold anything.
  void add_parts(int64_t token, int64_t head) {
    std::fill_n(sum_, outs_.width, 0);
    for (int64_t part = 0; part < outs_.layout.pages; ++part) {
      if (shares_[part] == 0) continue;
      reader_.point(0, outs_.layout.row(part, token, head));
      reader_.decode(1, part_, 0);
      const auto share = static_cast<float>(shares_[part]);
      for (int64_t d = 0; d < outs_.width; ++d) sum_[d] += share * part_[d];
    }
  }

  const Args& args_;
  RowSource outs_;
  int64_t pitch_;
  cpu::RowDecoder reader_;
  double* shares_;
  float* part_;
  float* sum_;
};

int64_t row_count(const Args& args) { return args.outs.shape[1] * args.outs.shape[2]; }

int workers_for(const Args& args, int threads) {
  const Dims& shape = args.outs.shape;
  return cpu::workers_for(row_count(args), shape[0] * shape[3] * size_of(args.outs.dtype), threads);
}

}  // namespace

size_t cpu_workspace(const Args& args, const Context& context) {
  return workers_for(args, context.threads) * cpu::bytes_of<Merger>(args);
}

void run_on_cpu(const Args& args, const Context& context) {
  const InterruptCheck check_interrupt;
  cpu::parallel_with<Merger>(args, Arena(context.workspace), context,
                             workers_for(args, context.threads), row_count(args),
                             [&](Merger& merger, int64_t begin, int64_t end) {
                               merger.merge(begin, end, check_interrupt);
                             });
}

}  // namespace latentops::ops::merge_attention
