#include "ops/rope/op.h"

#include "core/check.h"
#include "core/schema.h"

namespace latentops::ops::rope {
namespace {

void check(const Args& args) {
  check_even_width("x", args.x);
  check_type_or_fp32("cos", args.cos, args.x.dtype);
  check_type_or_fp32("sin", args.sin, args.x.dtype);
  check_broadcasts("cos", args.cos, args.x.shape);
  check_broadcasts("sin", args.sin, args.x.shape);
}

const Operator& define() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("x", args.x, kFloatTypes);
  schema.input("cos", args.cos, kFloatTypes);
  schema.input("sin", args.sin, kFloatTypes);
  schema.option("rope", args.rope, kStyles);
  schema.output("out", args.out, args.x);
  schema.check<check>();
  schema.reference<reference>();
  schema.kernel<run_on_cpu, cpu_workspace>(DeviceType::cpu);
  cuda::add_kernel<run_on_cuda>(schema);
  return schema.finish();
}

}  // namespace

void check_even_width(std::string_view name, const Tensor& tensor) {
  if (tensor.rank() > 0 && tensor.shape[-1] % 2 == 0) return;
  refuse(ErrorKind::value, name, "a last axis of even size", text("shape ", tensor.shape));
}

const Operator& definition() {
  static const Operator& op = define();
  return op;
}

}  // namespace latentops::ops::rope

void latentops::rope(const RopeArgs& args, const Context& context) {
  ops::rope::definition().run(&args, context);
}
