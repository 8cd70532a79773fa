#include "ops/rms_norm/op.h"

#include "core/check.h"
#include "core/schema.h"

namespace latentops::ops::rms_norm {
namespace {

void check(const Args& args) {
  if (args.x.rank() == 0) refuse(ErrorKind::value, "x", "shape [..., D]", "[]");
  check_type_or_fp32("gamma", args.gamma, args.x.dtype);
  check_shape("gamma", args.gamma, {args.x.shape[-1]});
  check_epsilon(args.epsilon);
}

const Operator& define() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("x", args.x, kFloatTypes);
  schema.input("gamma", args.gamma, kFloatTypes);
  schema.option("epsilon", args.epsilon);
  schema.output("out", args.out, args.x);
  schema.check<check>();
  schema.reference<reference>();
  schema.kernel<run_on_cpu, cpu_workspace>(DeviceType::cpu);
  cuda::add_kernel<run_on_cuda>(schema);
  return schema.finish();
}

}  // namespace

const Operator& definition() {
  static const Operator& op = define();
  return op;
}

}  // namespace latentops::ops::rms_norm

void latentops::rms_norm(const RmsNormArgs& args, const Context& context) {
  ops::rms_norm::definition().run(&args, context);
}
