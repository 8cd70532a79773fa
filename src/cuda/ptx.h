// All of the inline PTX, for sm_80 and later. Without nvcc these are only declared, and the tests'
// emulator defines them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace latentops::cuda {

// A warp holds a matrix in fragments of 8 x 8. Lane l has row l / 4, and the two columns from
// 2 * (l % 4) on, which in a 16-bit type are the halves of one register.
struct Fragments {
  uint32_t pair[4];
};

// The block's dynamic shared memory, aligned to 16 bytes.
__device__ std::byte* shared_memory();

// Loads four fragments from shared memory. Lane l names row l % 8 of fragment l / 8: 16 bytes.
template <bool kTransposed>
__device__ Fragments load_fragments(const void* row);

// sums [16, 8] += a [16, 16] * transpose(b [8, 16]), where T is __half or __nv_bfloat16. The
// fragments of `a` and `sums` go down first, and then across.
template <class T>
__device__ void multiply_add(float (&sums)[4], const Fragments& a, uint32_t b_left,
                             uint32_t b_right);

// Starts a copy of 16 bytes from global to shared memory.
__device__ void copy_async(void* to, const void* from);
// Closes this thread's group of copies.
__device__ void commit_copies();
// Waits until at most kPending of this thread's groups are unfinished.
template <int kPending>
__device__ void wait_for_copies();

// Starts to bring a line of global memory into L2.
__device__ void prefetch(const void* address);

#ifdef __CUDACC__

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline std::byte* shared_memory() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<std::byte*>(memory);
}

template <bool kTransposed>
__device__ Fragments load_fragments(const void* row) {
  Fragments f;
#define LATENTOPS_LDMATRIX(suffix)                                                       \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(f.pair[0]), "=r"(f.pair[1]), "=r"(f.pair[2]), "=r"(f.pair[3])      \
               : "r"(shared_address(row))                                                \
               : "memory")
  if constexpr (kTransposed) {
    LATENTOPS_LDMATRIX(".trans");
  } else {
    LATENTOPS_LDMATRIX("");
  }
#undef LATENTOPS_LDMATRIX
  return f;
}

template <class T>
__device__ void multiply_add(float (&sums)[4], const Fragments& a, uint32_t b_left,
                             uint32_t b_right) {
#define LATENTOPS_MMA(type)                                                                   \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                         \
               ".f32"                                                                         \
               " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                       \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                   \
               : "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]), "r"(b_left), \
                 "r"(b_right))
  if constexpr (std::is_same_v<T, __half>) {
    LATENTOPS_MMA("f16");
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    LATENTOPS_MMA("bf16");
  }
#undef LATENTOPS_MMA
}

__device__ inline void copy_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from))
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(address)));
}

#endif

}  // namespace latentops::cuda
