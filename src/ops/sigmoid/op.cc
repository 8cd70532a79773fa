#include "ops/sigmoid/op.h"

#include <cmath>

#include "core/builtins.h"
#include "core/elements.h"
#include "latentops/loops.h"
#include "latentops/simd_kernels.h"
#include "ops/activation/op.h"

namespace latentops::ops::sigmoid {
namespace {

double value_at(double x) { return std::exp(std::min(x, 0.0)) / (1 + std::exp(-std::abs(x))); }
double gradient_at(double y, double grad) { return grad * (y * (1 - y)); }

void reference(const Args& args) {
  for (int64_t i = 0; i < args.x.elements(); ++i)
    write_value(args.y, i, value_at(read_value(args.x, i)));
}

void backward_reference(const Args& args, const Args& grad) {
  for (int64_t i = 0; i < args.y.elements(); ++i)
    write_value(grad.x, i, gradient_at(read_value(args.y, i), read_value(grad.y, i)));
}

void run_on_cpu(const Args& args, const Context& context) {
  if (args.x.dtype == DType::fp64)
    return map_elements<double>(context, context.tiles[0], value_at, args.y, args.x);
  detail::cpu_kernels<Args>(context.isa).forward(args, context);
}

void backward_on_cpu(const Args& args, const Args& grad, const Context& context) {
  if (args.y.dtype == DType::fp64)
    return map_elements<double>(context, context.tiles[0], gradient_at, grad.x, args.y, grad.y);
  detail::cpu_kernels<Args>(context.isa).backward(args, grad, context);
}

}  // namespace

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("x", args.x, kDifferentiableTypes);
  schema.output("y", args.y, args.x);
  schema.tile(grain_tile());
  schema.cost([](const Args& given) { return for_each_value(given.x, 20); });
  schema.declines([](const Args& given, const Site& site) {
    return activation::why_the_host_is_faster(given.x, site);
  });
  schema.reference(reference);
  schema.kernel(DeviceType::cpu, run_on_cpu);

  schema.differentiates(args.x);
  schema.saves(args.y);
  schema.backward_cost([](const Args& given) { return for_each_value(given.y, 3); });
  schema.backward_reference(backward_reference);
  schema.backward_kernel(DeviceType::cpu, backward_on_cpu);
#ifdef LATENTOPS_HAS_CUDA
  cuda::add_kernel(schema, run_on_cuda);
  cuda::add_backward_kernel(schema, backward_on_cuda);
#endif
  return schema.finish();
}

}  // namespace latentops::ops::sigmoid

void latentops::sigmoid(const SigmoidArgs& args, const Context& context) {
  run_builtin(args, context);
}
