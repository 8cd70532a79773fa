#include "norm/cpu/kernels.h"
#include "norm/cpu/simd/add.h"
#include "norm/cpu/simd/columns.h"
#include "norm/cpu/simd/gradient.h"
#include "norm/cpu/simd/layer_norm.h"

LATENTOPS_ISA_BEGIN
namespace {

NormKernel<AddJob> pick_add(DType type) {
  return visit_float(type, [&]<class T>(T) -> NormKernel<AddJob> {
    if constexpr (kIsInherited<T>) {
      return compiled<NormKernels, kBaseIsa>().add(type);
    } else {
      return AddRows<T>::run;
    }
  });
}

// Only the activations that some operator pairs with each kind of norm are built.
NormKernel<LayerNormJob> pick_layer_norm(DType type, Activation activation) {
  return visit_float(type, [&]<class T>(T) -> NormKernel<LayerNormJob> {
    if constexpr (kIsInherited<T>) {
      return compiled<NormKernels, kBaseIsa>().layer_norm(type, activation);
    } else {
      if (activation == Activation::silu) no_kernel_for("silu after a row's norm");
      return activation == Activation::gelu        ? LayerNormRows<T, Activation::gelu>::run
             : activation == Activation::gelu_tanh ? LayerNormRows<T, Activation::gelu_tanh>::run
                                                   : LayerNormRows<T, Activation::none>::run;
    }
  });
}

NormKernel<ColumnNormJob> pick_columns(DType type, Activation activation) {
  return visit_float(type, [&]<class T>(T) -> NormKernel<ColumnNormJob> {
    if constexpr (kIsInherited<T>) {
      return compiled<NormKernels, kBaseIsa>().columns(type, activation);
    } else {
      if (activation == Activation::silu) return NormColumns<T, Activation::silu>::run;
      if (activation != Activation::none) no_kernel_for("gelu after a group's norm");
      return NormColumns<T, Activation::none>::run;
    }
  });
}

NormKernel<ColumnSumsJob> pick_column_sums(DType type) {
  return visit_float(type, [&]<class T>(T) -> NormKernel<ColumnSumsJob> {
    if constexpr (kIsInherited<float>) {
      return compiled<NormKernels, kBaseIsa>().column_sums(type);
    } else {
      return ColumnSums<T>::run;
    }
  });
}

NormKernel<NormGradientJob> pick_gradient(Activation activation) {
  return visit_activation(activation, []<Activation kActivation>() -> NormKernel<NormGradientJob> {
    if constexpr (kIsInherited<float>) {
      return compiled<NormKernels, kBaseIsa>().gradient(kActivation);
    } else {
      return norm_gradient<kActivation>;
    }
  });
}

constexpr NormKernels kNormKernels = {pick_add, pick_layer_norm, pick_column_sums, pick_columns,
                                      pick_gradient};

}  // namespace
LATENTOPS_ISA_END

namespace latentops::cpu {

template <>
const NormKernels& compiled<NormKernels, Isa::LATENTOPS_ISA_NAME>() {
  return LATENTOPS_ISA_NAME::kNormKernels;
}

}  // namespace latentops::cpu
