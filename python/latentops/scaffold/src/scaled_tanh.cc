#include "scaled_tanh.h"

#include <latentops/plugin.h>

namespace scaled_tanh_op {
namespace {

using namespace latentops;

// Kernels get checked arguments, with any strides. map_elements follows those, on several threads.
void forward_on_cpu(const Args& args, const Context& context) {
  with_type_of(args.x, [&]<class T>(T) {
    map_elements<T>(context, context.tiles[0], Value<T>{static_cast<T>(args.alpha)}, args.y,
                    args.x);
  });
}

// grad.y is the gradient of args.y, and grad.x is to be filled.
void backward_on_cpu(const Args& args, const Args& grad, const Context& context) {
  with_type_of(args.y, [&]<class T>(T) {
    map_elements<T>(context, context.tiles[0], Gradient<T>{static_cast<T>(args.alpha)}, grad.x,
                    args.y, grad.y);
  });
}

void check(const Args& args) {
  require(std::isfinite(args.alpha), "alpha", "a finite number", args.alpha);
}

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("x", args.x, {DType::fp32, DType::fp64});
  schema.option("alpha", args.alpha);
  schema.output("y", args.y, args.x);  // of x's type and shape
  schema.check(check);
  schema.autocast(Autocast::fp32, args.x);
  schema.tile({"grain", 4096, {1024, 4096, 16384}});  // the fewest values that a thread takes
  schema.cost([](const Args& given) { return for_each_value(given.x, 20); });
  schema.kernel(DeviceType::cpu, forward_on_cpu);

  schema.differentiates(args.x);
  schema.saves(args.y);
  schema.backward_cost([](const Args& given) { return for_each_value(given.y, 4); });
  schema.backward_kernel(DeviceType::cpu, backward_on_cpu);
#ifdef LATENTOPS_HAS_CUDA
  schema.kernel(DeviceType::cuda, forward_on_cuda);
  schema.backward_kernel(DeviceType::cuda, backward_on_cuda);
#endif
  return schema.finish();
}

}  // namespace
}  // namespace scaled_tanh_op

LATENTOPS_PLUGIN("scaled_tanh", scaled_tanh_op::declare)
