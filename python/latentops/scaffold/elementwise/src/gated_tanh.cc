#include "gated_tanh.h"

#include <latentops/plugin.h>

namespace gated_tanh_op {
namespace {

using namespace latentops;

void check(const Args& args) {
  check_shape("up", args.up, args.gate.shape);
  require(std::isfinite(args.alpha), "alpha", "a finite number", args.alpha);
}

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.describe("Return tanh(alpha * gate) * up.");
  schema.input("gate", args.gate, kFloatTypes);
  schema.input("up", args.up, kFloatTypes);
  schema.option("alpha", args.alpha);
  schema.output("y", args.y, args.gate);  // of the gate's type and shape
  schema.check(check);
  schema.differentiates(args.gate, args.up);
  schema.tile(grain_tile());  // the fewest values that a thread takes
  schema.cost([](const Args& given) { return for_each_value(given.gate, 25); });
  schema.backward_cost([](const Args& given) { return for_each_value(given.gate, 30); });
  add_simd_kernels(schema);
  return schema.finish();
}

}  // namespace
}  // namespace gated_tanh_op

LATENTOPS_PLUGIN("gated_tanh", gated_tanh_op::declare)
