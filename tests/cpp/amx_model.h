// A software model of Intel's tile unit. On a CPU without AMX each tile instruction raises SIGILL;
// the model then decodes it and does its work. So it runs the very code that the compiler made.
// It aborts wherever the hardware would fault: on a bad configuration, on a tile that is not
// configured, and on shapes that do not fit.
#pragma once

namespace latentops::test {

// From now on, for the whole process. A build with LATENTOPS_EMULATE_AVX512 does this as it starts.
void install_amx_model();

}  // namespace latentops::test
