#pragma once

namespace latentops {

// The library's own pool, as a ParallelFor.
void run_on_own_pool(void* unused, int workers, void (*work)(void* job, int worker), void* job);

}  // namespace latentops
