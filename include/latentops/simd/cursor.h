// Reals to and from a CPU's memory, for the loops.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "latentops/simd/real.h"

LATENTOPS_ISA_BEGIN

// Where whole Reals lie. A vector's values are neighbours, and a Real's vectors are `chain_stride`
// bytes apart. The type is a branch at each Real, which costs little beside so many values. So a
// loop is compiled once, and serves every mixture of types.
struct Cursor {
  std::byte* first;
  int64_t chain_stride;
  DType type;

  // `at` counts values.
  LATENTOPS_INLINE Real read(int64_t at) const {
    if (type == DType::fp32) return read_as<float>(at);
    return type == DType::bf16 ? read_as<Bf16>(at) : read_as<Fp16>(at);
  }

  // It `streams` only where the address allows. An absent tensor takes nothing.
  LATENTOPS_INLINE void write(int64_t at, Real real, bool streams) const {
    if (type == DType::fp32) {
      std::byte* const to = first + at * 4;
      if (streams && is_aligned(to)) {
        LATENTOPS_FOR_EACH_CHAIN put<StoreMode::stream>(to + i * chain_stride, Packed(real.v[i]));
      } else {
        LATENTOPS_FOR_EACH_CHAIN store(to + i * chain_stride, real.v[i]);
      }
    } else if (type == DType::bf16) {
      write_halves<Bf16>(first + at * 2, real, streams);
    } else if (type == DType::fp16) {
      write_halves<Fp16>(first + at * 2, real, streams);
    }
  }

 private:
  using Half = long long __attribute__((vector_size(kVectorBytes / 2)));

  LATENTOPS_INLINE static bool is_aligned(const std::byte* address) {
    return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
  }

  template <class T>
  LATENTOPS_INLINE Real read_as(int64_t at) const {
    LATENTOPS_EACH_CHAIN(Real, load(reinterpret_cast<const T*>(first + i * chain_stride) + at));
  }

  template <class T>
  LATENTOPS_INLINE void write_halves(std::byte* to, Real real, bool streams) const {
    constexpr int64_t kHalf = kVectorBytes / 2;
#pragma GCC unroll 4
    for (int i = 0; i < kChains; i += 2, to += 2 * chain_stride) {
      const Packed both = pack<T>({real.v[i], real.v[i + 1]});
      if (chain_stride != kHalf) {
        store(to, half_of<0>(both));
        store(to + chain_stride, half_of<1>(both));
      } else if (streams && is_aligned(to)) {
        put<StoreMode::stream>(to, both);
      } else {
        store(to, both);
      }
    }
  }

  template <int kWhich>
  LATENTOPS_INLINE static Half half_of(Packed both) {
    return load_as<Half>(reinterpret_cast<const std::byte*>(&both) + kWhich * sizeof(Half));
  }
};

// Values of one tensor that lie `stride` bytes apart, in rows that lie `row_stride` bytes apart.
struct Strided {
  std::byte* first;
  int64_t stride;
  int64_t row_stride;
};

// Copies `count` values of `size` bytes in each of so many rows.
[[gnu::noinline]] inline void copy_values(Strided to, Strided from, int64_t size, int rows,
                                          int64_t count) {
  if (count == 0) return;  // An empty tensor may have no address.
  for (int row = 0; row < rows; ++row, to.first += to.row_stride, from.first += from.row_stride) {
    if (to.stride == size && from.stride == size) {
      std::memcpy(to.first, from.first, count * size);
    } else if (size == 4) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i)
        std::memcpy(to.first + i * to.stride, from.first + i * from.stride, 4);
    } else {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i)
        std::memcpy(to.first + i * to.stride, from.first + i * from.stride, 2);
    }
  }
}

LATENTOPS_ISA_END
