// Prefetches for kernels that are bound by memory.
#pragma once

#include <cstdint>

namespace latentops::cpu {

// A prefetch into L1 holds one of the core's buffers for misses until its line arrives. Most cores
// have only 10 to 24, which the loads and stores need, so their prefetches stop at L2. Zen 5 has
// enough, and a kernel that computes as it reads runs up to a fifth faster if they go on to L1.
[[gnu::visibility("hidden")]] extern const bool prefetches_to_l1;

// The addresses need not exist.
template <class... Address>
[[gnu::always_inline]] inline void prefetch_to_l2(Address... at) {
  (__builtin_prefetch(reinterpret_cast<const void*>(at), /*rw=*/0, /*locality=*/2), ...);
}

// `never` is the non-temporal hint, for lines that are read only once. On Zen 5 it makes a q4_0
// model's decode step 2% faster, and does nothing for bf16. The values are the builtin's locality.
enum class Reuse { never = 0, soon = 3 };

template <Reuse kReuse = Reuse::soon, class... Address>
[[gnu::always_inline]] inline void prefetch_to_l1(Address... at) {
  (__builtin_prefetch(reinterpret_cast<const void*>(at), /*rw=*/0, static_cast<int>(kReuse)), ...);
}

template <class... Address>
[[gnu::always_inline]] inline void prefetch_to_best_level(Address... at) {
  prefetches_to_l1 ? prefetch_to_l1(at...) : prefetch_to_l2(at...);
}

}  // namespace latentops::cpu
