#include "scaled_softmax.h"

#include <latentops/plugin.h>

namespace scaled_softmax_op {
namespace {

using namespace latentops;

void check(const Args& args) {
  require(args.x.rank() >= 1, "x", "at least one axis", args.x.shape);
  require(std::isfinite(args.alpha), "alpha", "a finite number", args.alpha);
}

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.describe("Return the softmax of alpha * x, along the last axis.");
  schema.input("x", args.x, kFloatTypes);
  schema.option("alpha", args.alpha);
  schema.output("y", args.y, args.x);  // of x's type and shape
  schema.check(check);
  schema.differentiates(args.x);
  schema.saves(args.y);
  schema.tile(grain_tile());  // the fewest values that a thread takes
  schema.cost([](const Args& given) { return for_each_value(given.x, 25); });
  schema.backward_cost([](const Args& given) { return for_each_value(given.y, 5); });
  add_simd_kernels(schema);
  return schema.finish();
}

}  // namespace
}  // namespace scaled_softmax_op

LATENTOPS_PLUGIN("scaled_softmax", scaled_softmax_op::declare)
