// A thread for each octet of the result.
#include "cuda/launch.h"
#include "ops/merge_attention/op.h"
#include "rows/cuda/rows.h"

namespace latentops::cuda {
namespace {

constexpr int kThreads = 128;

// Pages of the inputs are the parts.
struct Job {
  int64_t octets;
  int64_t octets_of_row;
  int64_t heads;
  Rows outs;
  CacheLayout lses;
  Rows out;
  CacheLayout lse;
  Sinks sinks;
};

__global__ void __launch_bounds__(kThreads, 1) merge_rows(const __grid_constant__ Job job) {
  if (thread_of_grid() >= job.octets) return;
  const Division place = divide(thread_of_grid(), job.octets_of_row);
  const Division row = divide(place.quotient, job.heads);
  const int column = kOctet * static_cast<int>(place.remainder);
  const auto in = [&](const CacheLayout& layout, int part) {
    return layout.row(part, row.quotient, row.remainder);
  };
  // Either infinity marks an empty part.
  const auto lse_of = [&](int part) {
    const float lse = *reinterpret_cast<const float*>(in(job.lses, part));
    return lse == kInfinity ? -kInfinity : lse;
  };
  const auto parts = static_cast<int>(job.lses.pages);

  float largest = -kInfinity;
  for (int part = 0; part < parts; ++part) largest = fmaxf(largest, lse_of(part));
  const auto weight_of = [&](int part) {
    const float lse = lse_of(part);
    return lse == -kInfinity ? 0 : expf(lse - largest);
  };
  CarefulSum sum;
  for (int part = 0; part < parts; ++part) sum.add(weight_of(part));
  const float sunk = job.sinks ? expf(job.sinks[row.remainder] - largest) : 0;

  Octet merged{};
  for (int part = 0; part < parts; ++part) {
    const float weight = weight_of(part);
    // A part with no share may hold anything. As on the CPU, that means none even in float64.
    const bool has_share = weight != 0 || lse_of(part) - largest > -745;
    if (!has_share) continue;
    const float share = weight / (sum.value() + sunk);
    const Octet values = job.outs.load(in(job.outs.layout, part), column);
    merged = Octet::of([&](int i) { return fmaf(share, values[i], merged[i]); });
  }
  job.out.store(in(job.out.layout, 0), column, merged);
  if (column == 0) *reinterpret_cast<float*>(in(job.lse, 0)) = largest + logf(sum.value());
}

}  // namespace
}  // namespace latentops::cuda

void latentops::ops::merge_attention::run_on_cuda(const Args& args, cuda::Queue& queue) {
  using namespace cuda;
  const int64_t octets_of_row = ceil_div(args.out.shape[2], kOctet);
  const Job job{.octets = args.lse.elements() * octets_of_row,
                .octets_of_row = octets_of_row,
                .heads = args.out.shape[1],
                .outs = Rows(RowSource::of(args.outs)),
                .lses = CacheLayout::nd(with_axis(args.lses, 3)),
                .out = Rows(RowSource::of(args.out)),
                .lse = CacheLayout::nd(with_axis(args.lse, 2)),
                .sinks = Sinks::of(args.sinks)};
  launch(queue, merge_rows, {ceil_div(job.octets, kThreads), kThreads}, job);
}
