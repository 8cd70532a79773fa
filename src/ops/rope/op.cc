#include "ops/rope/op.h"

#include "cache/checks.h"
#include "core/builtins.h"
#include "core/walk.h"
#include "latentops/check.h"
#include "rows/layout.h"

namespace latentops::ops::rope {
namespace {

void check_tables(const Args& args) {
  const Dims& shape = args.x.shape;
  check_rank("cos", args.cos, 2, "[positions, D]");
  check_shape("cos", args.cos, {args.cos.shape[0], shape[-1]});
  check_shape("sin", args.sin, args.cos.shape);
  const Dims& given = args.positions.shape;
  bool fits = given.rank() < shape.rank();
  for (int axis = 0; fits && axis < given.rank(); ++axis)
    fits = given[axis] == 1 || given[axis] == shape[axis];
  if (!fits) {
    refuse(ErrorKind::value, "positions",
           text("the first axes of x's shape ", shape, " without its last (or 1 on any of them)"),
           text(given));
  }
  check_token_count("positions", args.positions.elements());
}

void check_indices(const Args& args) {
  if (!args.positions) return;
  int64_t entry = 0;
  for_each_index(args.positions, [&](int64_t position) {
    if (position < 0 || position >= args.cos.shape[0]) [[unlikely]] {
      refuse(ErrorKind::index, "positions", text("one of the ", args.cos.shape[0], " rows of cos"),
             text(position, " at position ", entry));
    }
    ++entry;
  });
}

void check(const Args& args) {
  check_even_width("x", args.x);
  check_type_or_fp32("cos", args.cos, args.x.dtype);
  check_type_or_fp32("sin", args.sin, args.x.dtype);
  if (args.positions) return check_tables(args);
  check_broadcasts("cos", args.cos, args.x.shape);
  check_broadcasts("sin", args.sin, args.x.shape);
}

// Only the rows of a table that `positions` names are read.
Cost cost(const Args& args) {
  Cost least = for_each_value(args.x, 3);
  if (!args.positions) return least;
  const int64_t angles = args.positions.elements() * args.x.shape[-1];
  least.bytes = static_cast<double>(2 * args.x.elements() * size_of(args.x.dtype) +
                                    angles * (size_of(args.cos.dtype) + size_of(args.sin.dtype)));
  return least;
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
    const Args rotation{grad.out, args.cos, args.sin, args.rope, grad.x, false, args.positions};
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

Tensor positions_as_rows(const Args& args) {
  Tensor view = args.positions;
  while (view && view.rank() < args.x.rank()) view = with_axis(view, view.rank());
  return view;
}

std::vector<AngleGradient> angle_gradients(const Args& args, const Args& grad) {
  std::vector<AngleGradient> jobs;
  const Tensor positions = positions_as_rows(args);
  for (const Tensor* out : {&grad.cos, &grad.sin}) {
    if (!*out || out->elements() == 0) continue;
    // The axes along which the angles, or their positions, are broadcast go last, before the
    // values' own.
    const Tensor& runs = positions ? positions : *out;
    std::vector<int> order;
    for (const bool wants_repeated : {false, true}) {
      for (int axis = -args.x.rank(); axis < -1; ++axis) {
        if ((axis < -runs.rank() || runs.shape[axis] == 1) == wants_repeated) order.push_back(axis);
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
                    row_count(args.x) / std::max<int64_t>(1, row_count(runs)), args.positions});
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
  schema.optional_input("positions", args.positions, kIndexTypes);
  schema.output("out", args.out, args.x);
  schema.autocast(Autocast::activation, args.x);
  schema.autocast(Autocast::weight, args.cos, args.sin);
  schema.check(check);
  schema.check_indices(check_indices);
  schema.cost(cost);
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
