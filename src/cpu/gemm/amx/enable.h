#pragma once

#include "cpu/isa.h"

namespace latentops::cpu::gemm {

// Whether AMX may be used, on a CPU that has it. The first call asks Linux for permission, and then
// compares the products of the level's AMX kernel with those of its fp32 vector kernel.
bool enable_amx(const Level& level);

}  // namespace latentops::cpu::gemm
