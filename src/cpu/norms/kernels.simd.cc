#include "cpu/norms.h"
#include "cpu/norms/columns.h"
#include "cpu/norms/gradient.h"
#include "cpu/norms/rows.h"

namespace latentops::cpu {
namespace {

namespace isa = LATENTOPS_ISA_NAME;

// Only the activations that some operator pairs with each kind of norm are built.
NormKernel<RowNormJob> pick_rows(DType type, Activation activation) {
  return visit_float(type, [&]<class T>(T) -> NormKernel<RowNormJob> {
    if (activation == Activation::silu) no_kernel_for("silu after a row's norm");
    return activation == Activation::gelu        ? isa::NormRows<T, Activation::gelu>::run
           : activation == Activation::gelu_tanh ? isa::NormRows<T, Activation::gelu_tanh>::run
                                                 : isa::NormRows<T, Activation::none>::run;
  });
}

NormKernel<ColumnNormJob> pick_columns(DType type, Activation activation) {
  return visit_float(type, [&]<class T>(T) -> NormKernel<ColumnNormJob> {
    if (activation == Activation::silu) return isa::NormColumns<T, Activation::silu>::run;
    if (activation != Activation::none) no_kernel_for("gelu after a group's norm");
    return isa::NormColumns<T, Activation::none>::run;
  });
}

NormKernel<ColumnSumsJob> pick_column_sums(DType type) {
  return visit_float(
      type, []<class T>(T) -> NormKernel<ColumnSumsJob> { return isa::ColumnSums<T>::run; });
}

NormKernel<NormGradientJob> pick_gradient(Activation activation) {
  return visit_activation(activation, []<Activation kActivation>() -> NormKernel<NormGradientJob> {
    return isa::norm_gradient<kActivation>;
  });
}

}  // namespace

template <>
const NormKernels& norm_kernels_for<Isa::LATENTOPS_ISA_NAME>() {
  static constexpr NormKernels kKernels = {pick_rows, pick_column_sums, pick_columns,
                                           pick_gradient};
  return kKernels;
}

}  // namespace latentops::cpu
