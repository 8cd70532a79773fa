#include "ops/rms_norm/op.h"

#include "core/builtins.h"
#include "latentops/check.h"
#include "norm/norm.h"

namespace latentops::ops::rms_norm {
namespace {

void check(const Args& args) {
  if (args.x.rank() == 0) refuse(ErrorKind::value, "x", "shape [..., D]", "[]");
  check_type_or_fp32("gamma", args.gamma, args.x.dtype);
  check_shape("gamma", args.gamma, {args.x.shape[-1]});
  check_epsilon(args.epsilon);
}

Norm as_norm(const Args& args) {
  return {.x = args.x, .weight = args.gamma, .epsilon = args.epsilon, .out = args.out};
}

}  // namespace

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("x", args.x, kDifferentiableTypes);
  schema.input("gamma", args.gamma, kDifferentiableTypes);
  schema.option("epsilon", args.epsilon);
  schema.output("out", args.out, args.x);
  schema.autocast(Autocast::activation, args.x);
  schema.autocast(Autocast::weight, args.gamma);
  schema.check(check);
  schema.cost([](const Args& given) { return for_each_value(given.x, 4); });
  schema.reference(reference);
  schema.fp64_by_reference();
  schema.kernel(DeviceType::cpu, run_on_cpu, cpu_workspace);
#ifdef LATENTOPS_HAS_CUDA
  cuda::add_kernel(schema, run_on_cuda);
#endif
  schema.differentiates(args.x, args.gamma);
  add_norm_backward<as_norm>(schema);
  return schema.finish();
}

}  // namespace latentops::ops::rms_norm

void latentops::rms_norm(const RmsNormArgs& args, const Context& context) {
  run_builtin(args, context);
}
