#include "ops/activation/op.h"

#include "core/builtins.h"
#include "core/elements.h"
#include "cuda/queue.h"
#include "latentops/simd_kernels.h"

namespace latentops::ops::activation {
namespace {

Activation activation_of(const GeluArgs& args) { return gelu_by(args.approximate); }
Activation activation_of(const SiluArgs& /*args*/) { return Activation::silu; }

template <class Args>
Declaration with_kernels(Schema<Args>& schema) {
  schema.output("out", schema.args.out, schema.args.x);
  schema.tile(grain_tile());
  schema.fp64_by_reference();
  schema.declines(
      [](const Args& args, const Site& site) { return why_the_host_is_faster(args.x, site); });
  schema.cost([](const Args& args) { return for_each_value(args.x, 22); });
  schema.reference([](const Args& args) {
    for (int64_t i = 0; i < args.x.elements(); ++i)
      write_value(args.out, i, activated(activation_of(args), read_value(args.x, i)));
  });

  schema.differentiates(schema.args.x);
  schema.backward_cost([](const Args& args) { return for_each_value(args.x, 30); });
  schema.backward_reference([](const Args& args, const Args& grad) {
    for (int64_t i = 0; i < args.x.elements(); ++i)
      write_value(grad.x, i,
                  read_value(grad.out, i) * slope_of(activation_of(args), read_value(args.x, i)));
  });
  add_simd_kernels(schema);
  Declaration declared = schema.finish();
  cuda::put_on_queues(Args::kName, declared);
  return declared;
}

}  // namespace

std::string why_the_host_is_faster(const Tensor& x, const Site& site) {
  constexpr int64_t kLeastValues = 1 << 14;
  if (site.follows_operator) return {};
  if (site.host_compiles) return "the host's compiler fuses it with its neighbours";
  if (x.elements() < kLeastValues)
    return text("a call of its own does not pay below ", kLeastValues, " values");
  return x.rank() >= 4 ? "the host keeps an image's layout" : "";
}

Declaration declare_gelu() {
  Schema<GeluArgs> schema;
  schema.input("x", schema.args.x, kDifferentiableTypes);
  schema.option("approximate", schema.args.approximate, kApproximations);
  return with_kernels(schema);
}

Declaration declare_silu() {
  Schema<SiluArgs> schema;
  schema.input("x", schema.args.x, kDifferentiableTypes);
  return with_kernels(schema);
}

}  // namespace latentops::ops::activation

void latentops::gelu(const GeluArgs& args, const Context& context) { run_builtin(args, context); }
void latentops::silu(const SiluArgs& args, const Context& context) { run_builtin(args, context); }
