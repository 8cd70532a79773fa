#include "cpu/gemm/amx/enable.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

namespace latentops::cpu::gemm {
namespace {

// Without it the first tile instruction raises SIGILL. Linux grants it from 5.16 on, to the whole
// process, unless some thread's alternate signal stack is too small for the tiles' 8 KiB.
bool has_permission() {
#if defined(__x86_64__)
  constexpr long kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr long kTileData = 18;               // XFEATURE_XTILEDATA
  const bool is_granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#if defined(LATENTOPS_EMULATE_AVX512)
  return is_granted || errno != EPERM;  // The model needs none, but a test can still refuse it.
#else
  return is_granted;
#endif
#else
  return false;
#endif
}

}  // namespace

bool enable_amx() {
  static const bool is_enabled = has_permission();
  return is_enabled;
}

}  // namespace latentops::cpu::gemm
