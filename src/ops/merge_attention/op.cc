#include "ops/merge_attention/op.h"

#include <cmath>
#include "core/builtins.h"

#include "cache/checks.h"
#include "latentops/check.h"
#include "latentops/numbers.h"

namespace latentops::ops::merge_attention {
namespace {

constexpr int64_t kMaxParts = int64_t{1} << 16;

void check(const Args& args) {
  check_rank("outs", args.outs, 4, "[parts, T, H, D]");
  const Dims& shape = args.outs.shape;
  if (shape[0] > kMaxParts) {
    refuse(ErrorKind::value, "outs", text("at most ", kMaxParts, " parts"), text(shape[0]));
  }
  check_width("outs", shape[3]);
  check_shape("lses", args.lses, {shape[0], shape[1], shape[2]});
  check_sinks(args.sinks, shape[2]);
}

}  // namespace

double to_shares(std::span<double> lses, Sinks sinks, int64_t head) {
  double largest = -kWideInfinity;
  for (const double lse : lses) largest = std::isinf(lse) ? largest : std::max(largest, lse);
  double sum = 0;
  for (double& lse : lses) {
    lse = std::isinf(lse) ? 0 : std::exp(lse - largest);
    sum += lse;
  }
  const double sunk = sinks ? std::exp(sinks[head] - largest) : 0;
  for (double& share : lses) share = share == 0 ? 0 : share / (sum + sunk);
  return largest + std::log(sum);
}

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("outs", args.outs, kFloatTypes);
  schema.input("lses", args.lses, kFp32Only);
  schema.start_appending();
  add_sinks(schema);
  const auto of_outs = [&](int axis) { return schema.axis(args.outs, axis); };
  schema.output("out", args.out, args.outs, {of_outs(1), of_outs(2), of_outs(3)});
  schema.output("lse", args.lse, args.lses, {of_outs(1), of_outs(2)});
  schema.autocast(Autocast::fp32, args.lses);
  schema.check(check);
  schema.cost([](const Args& given) { return for_each_value(given.outs, 2); });
  schema.reference(reference);
  schema.kernel(DeviceType::cpu, run_on_cpu, cpu_workspace);
#ifdef LATENTOPS_HAS_CUDA
  cuda::add_kernel(schema, run_on_cuda);
#endif
  return schema.finish();
}

}  // namespace latentops::ops::merge_attention

void latentops::merge_attention(const MergeAttentionArgs& args, const Context& context) {
  run_builtin(args, context);
}
