#pragma once

namespace latentops::cpu::gemm {

// Whether AMX may be used, on a CPU that has it. The first call asks Linux for permission.
bool enable_amx();

}  // namespace latentops::cpu::gemm
