// Instruction sets, and the choice among them at run time.
#pragma once

namespace latentops::cpu {

// Within an architecture, a later set includes the earlier ones.
enum class Isa { portable, avx2, avx512, avx512_bf16, neon, neon_bf16 };

Isa active_isa();

// Whether the CPU multiplies 16-bit matrices in a unit that we do not use: Intel's AMX.
bool has_matrix_unit();

}  // namespace latentops::cpu
