// Another thread may refill a caller's indices between their check and their use. So on the CPU a
// call copies them to its workspace, and both the check and the kernel read the copies.
#pragma once

#include <cstddef>

#include "core/arena.h"
#include "latentops/registry.h"

namespace latentops {

// The workspace that the copies take; 0 if the call has none. It reads no tensor's data.
size_t index_copies_bytes(const Operator& op, const void* args);

// Makes the copies, and points the call's tensors at them.
void copy_indices(Call& call, Arena arena);

}  // namespace latentops
