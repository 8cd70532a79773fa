#include "cpu/gemm.h"
#include "latentops/numbers.h"

namespace latentops::cpu::gemm {

const Kernel& choose(const Level& level, Problem problem) {
  for (const Isa isa : {level.isa, base_of(level.isa)}) {
    for (const Kernel& kernel : kernels_for<Kernels>(isa).all) {
      if (includes(level.features, kernel.needs) && problem.n >= kernel.least_n(problem.a) &&
          (kernel.operand == DType::fp32 || problem.may_round_to_bf16))
        return kernel;
    }
  }
  no_kernel_for("a matrix product with no columns");
}

}  // namespace latentops::cpu::gemm
