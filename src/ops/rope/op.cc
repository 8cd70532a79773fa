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

// The inverse is the transpose, y = R^T x, which is what a backward kernel does to a gradient. And
// since g . R^T x = R g . x, the gradients of its angles are those of the rotation of g.
template <auto kRotate, auto kBackward, class... Where>
struct EitherWay {
  static void forward(const Args& args, Where... where) {
    if (!args.inverse) return kRotate(args, where...);
    kBackward(args, {.x = args.out, .out = args.x}, where...);
  }

  static void backward(const Args& args, const Args& grad, Where... where) {
    if (!args.inverse) return kBackward(args, grad, where...);
    const Args rotation{grad.out, args.cos, args.sin, args.rope, grad.x};
    if (grad.x) kRotate(rotation, where...);
    kBackward(rotation, {.cos = grad.cos, .sin = grad.sin, .out = args.x}, where...);
  }
};

size_t forward_bytes(const Args& args, const Context& context) {
  return args.inverse ? backward_cpu_workspace(args, context) : cpu_workspace(args, context);
}

size_t backward_bytes(const Args& args, const Context& context) {
  const size_t own = backward_cpu_workspace(args, context);
  if (!args.inverse) return own;
  // The gradient's rows may be strided where x's are not, and then take more room to read.
  Args strided = args;
  strided.x.strides[strided.x.rank() - 1] = 2;
  return std::max(own, cpu_workspace(strided, context));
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
  schema.start_appending();
  schema.option("inverse", args.inverse);
  schema.output("out", args.out, args.x);
  schema.autocast(Autocast::activation, args.x);
  schema.autocast(Autocast::weight, args.cos, args.sin);
  schema.check(check);
  schema.cost([](const Args& given) { return for_each_value(given.x, 3); });
  using Reference = EitherWay<reference, backward_reference>;
  using OnCpu = EitherWay<run_on_cpu, backward_on_cpu, const Context&>;
  schema.reference(Reference::forward);
  schema.fp64_by_reference();
  schema.kernel(DeviceType::cpu, OnCpu::forward, forward_bytes);

  schema.differentiates(args.x, args.cos, args.sin);
  schema.backward_cost([](const Args& given) { return for_each_value(given.x, 3); });
  schema.backward_reference(Reference::backward);
  schema.backward_kernel(DeviceType::cpu, OnCpu::backward, backward_bytes);
#ifdef LATENTOPS_HAS_CUDA
  using OnCuda = EitherWay<run_on_cuda, backward_on_cuda, cuda::Queue&>;
  cuda::add_kernel(schema, OnCuda::forward);
  cuda::add_backward_kernel(schema, OnCuda::backward);
#endif
  return schema.finish();
}

}  // namespace latentops::ops::rope

void latentops::rope(const RopeArgs& args, const Context& context) { run_builtin(args, context); }
