// The emulated runtime has two devices. Work on the default stream runs at once. On any other it
// runs as late as it may, so a missing wait shows. Device memory is poison to the host.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

namespace emulator {

cudaError_t allow_shared(const void* kernel, int bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& thread);
cudaError_t find_symbol(void** address, const void* symbol, size_t bytes);

// Makes the runtime call after the next `count` fail. Returns whether an earlier one is still to.
bool fail_call_after(int count);

}  // namespace emulator
