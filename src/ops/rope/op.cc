#include "ops/rope/op.h"

#include "core/builtins.h"
#include "latentops/check.h"

namespace latentops::ops::rope {
namespace {

void check(const Args& args) {
  check_even_width("x", args.x);
  check_type_or_fp32("cos", args.cos, args.x.dtype);
  check_type_or_fp32("sin", args.sin, args.x.dtype);
  check_broadcasts("cos", args.cos, args.x.shape);
  check_broadcasts("sin", args.sin, args.x.shape);
}

}  // namespace

void check_even_width(std::string_view name, const Tensor& tensor) {
  if (tensor.rank() > 0 && tensor.shape[-1] % 2 == 0) return;
  refuse(ErrorKind::value, name, "a last axis of even size", text("shape ", tensor.shape));
}

std::vector<AngleGradient> angle_gradients(const Args& args, const Args& grad) {
  std::vector<AngleGradient> jobs;
  for (const Tensor* out : {&grad.cos, &grad.sin}) {
    if (!*out || out->elements() == 0) continue;
    // The axes along which the angles are broadcast go last, before the values' own.
    std::vector<int> order;
    for (const bool wants_repeated : {false, true}) {
      for (int axis = -args.x.rank(); axis < -1; ++axis) {
        if ((axis < -out->rank() || out->shape[axis] == 1) == wants_repeated) order.push_back(axis);
      }
    }
    const auto permuted = [&](const Tensor& tensor) {
      Tensor view = tensor;
      for (int to = 0; to < std::ssize(order); ++to) {
        view.shape[to] = tensor.shape[order[to]];
        view.strides[to] = tensor.strides[order[to]];
      }
      return view;
    };
    jobs.push_back({*out, out == &grad.sin, permuted(args.x), permuted(grad.out),
                    args.x.elements() / out->elements()});
  }
  return jobs;
}

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("x", args.x, kDifferentiableTypes);
  schema.input("cos", args.cos, kDifferentiableTypes);
  schema.input("sin", args.sin, kDifferentiableTypes);
  schema.option("rope", args.rope, kStyles);
  schema.output("out", args.out, args.x);
  schema.autocast(Autocast::activation, args.x);
  schema.autocast(Autocast::weight, args.cos, args.sin);
  schema.check(check);
  schema.cost([](const Args& given) { return for_each_value(given.x, 3); });
  schema.reference(reference);
  schema.fp64_by_reference();
  schema.kernel(DeviceType::cpu, run_on_cpu, cpu_workspace);

  schema.differentiates(args.x, args.cos, args.sin);
  schema.backward_cost([](const Args& given) { return for_each_value(given.x, 3); });
  schema.backward_reference(backward_reference);
  schema.backward_kernel(DeviceType::cpu, backward_on_cpu, backward_cpu_workspace);
#ifdef LATENTOPS_HAS_CUDA
  cuda::add_kernel(schema, run_on_cuda);
  cuda::add_backward_kernel(schema, backward_on_cuda);
#endif
  return schema.finish();
}

}  // namespace latentops::ops::rope

void latentops::rope(const RopeArgs& args, const Context& context) { run_builtin(args, context); }
