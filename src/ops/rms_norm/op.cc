#include "ops/rms_norm/op.h"

#include "core/builtins.h"
#include "latentops/check.h"

namespace latentops::ops::rms_norm {
namespace {

void check(const Args& args) {
  if (args.x.rank() == 0) refuse(ErrorKind::value, "x", "shape [..., D]", "[]");
  check_type_or_fp32("gamma", args.gamma, args.x.dtype);
  check_shape("gamma", args.gamma, {args.x.shape[-1]});
  check_epsilon(args.epsilon);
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

  schema.differentiates(args.x, args.gamma);
  schema.backward_cost([](const Args& given) { return for_each_value(given.x, 11); });
  schema.backward_reference(backward_reference);
  schema.backward_kernel(DeviceType::cpu, backward_on_cpu, backward_cpu_workspace);
#ifdef LATENTOPS_HAS_CUDA
  cuda::add_kernel(schema, run_on_cuda);
  cuda::add_backward_kernel(schema, backward_on_cuda, backward_cuda_workspace);
#endif
  return schema.finish();
}

}  // namespace latentops::ops::rms_norm

void latentops::rms_norm(const RmsNormArgs& args, const Context& context) {
  run_builtin(args, context);
}
