// Reals to and from a CPU's memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "latentops/simd/real.h"

LATENTOPS_ISA_BEGIN

inline constexpr int64_t kRealLanes = kChains * kLanes;

template <class T, class End>
LATENTOPS_INLINE Real load_real(const T* row, int64_t at, End end) {
  Real values;
#pragma GCC unroll 4
  for (int i = 0; i < kChains; i += 2) {
    const Two two = load_two(row, at + i * kLanes, end);
    values.v[i] = two.a;
    values.v[i + 1] = two.b;
  }
  return values;
}

// Rounded to T. Only whole vectors can stream.
template <class T, class End>
LATENTOPS_INLINE void store_or_stream(T* row, int64_t at, End end, Real values, bool streams) {
  constexpr int kVectors = sizeof(T) == 2 ? 2 : 1;  // in one store
  constexpr int kStores = kChains / kVectors;
  Packed packed[kStores];
#pragma GCC unroll 8
  for (int64_t i = 0; i < kStores; ++i) {
    const Vec* const v = &values.v[i * kVectors];
    packed[i] = kVectors == 1 ? Packed(v[0]) : pack<T>({v[0], v[kVectors - 1]});
  }
  auto* const to = reinterpret_cast<std::byte*>(row + at);
  if constexpr (!std::is_same_v<End, Whole>) {
    const int64_t bytes = (end - at) * int64_t{sizeof(T)};
#pragma GCC unroll 8
    for (int64_t i = 0; i < kStores; ++i) {
      if (i * kVectorBytes < bytes)
        store_first(to + i * kVectorBytes, packed[i],
                    std::min(bytes - i * kVectorBytes, kVectorBytes));
    }
  } else if (kCanStream && streams) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < kStores; ++i) put<StoreMode::stream>(to + i * kVectorBytes, packed[i]);
  } else {
#pragma GCC unroll 8
    for (int64_t i = 0; i < kStores; ++i) store(to + i * kVectorBytes, packed[i]);
  }
}

template <class T, class End>
LATENTOPS_INLINE void store_real(T* row, int64_t at, End end, Real values) {
  store_or_stream(row, at, end, values, false);
}

LATENTOPS_INLINE Vec folded(Real values) {
  static_assert(kChains == 4);
  return (values.v[0] + values.v[1]) + (values.v[2] + values.v[3]);
}

// Values of one tensor that lie `stride` bytes apart. Its type is a branch at each Real, which
// costs little beside so many values. So a loop is compiled once, and serves every mixture of
// types.
struct Run {
  std::byte* first;
  int64_t stride;
  DType type;
  DType dense_type;  // the same if the values are neighbours, and otherwise none
};

LATENTOPS_INLINE Run run_of(std::byte* first, int64_t stride, DType type) {
  return {first, stride, type, stride == size_of(type) ? type : DType::none};
}

template <class T>
LATENTOPS_INLINE Real gather(const std::byte* from, int64_t stride, int64_t count) {
  const auto* const first = reinterpret_cast<const T*>(from);
  if (stride == sizeof(T)) return load_real(first, 0, count);
  if (stride == 0) return load(first, 0, 1)[0];
  T values[kRealLanes];
  for (int64_t i = 0; i < count; ++i) std::memcpy(&values[i], from + i * stride, sizeof(T));
  return load_real(values, 0, count);
}

template <class T>
LATENTOPS_INLINE void scatter(std::byte* to, int64_t stride, int64_t count, Real real) {
  if (stride == sizeof(T)) return store_real(reinterpret_cast<T*>(to), 0, count, real);
  T values[kRealLanes];
  store_real(values, 0, Whole{}, real);
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * stride, &values[i], sizeof(T));
}

// A run's end, and values that are not neighbours, are rare enough for a call.
[[gnu::noinline, gnu::pure]] inline Real load_any(const std::byte* from, int64_t stride, DType type,
                                                  int64_t count) {
  if (type == DType::fp32) return gather<float>(from, stride, count);
  return type == DType::bf16 ? gather<Bf16>(from, stride, count)
                             : gather<Fp16>(from, stride, count);
}

[[gnu::noinline]] inline void store_any(std::byte* to, int64_t stride, DType type, int64_t count,
                                        Real real) {
  if (type == DType::fp32) return scatter<float>(to, stride, count, real);
  if (type == DType::bf16) return scatter<Bf16>(to, stride, count, real);
  scatter<Fp16>(to, stride, count, real);
}

// Values [at, at + count), where count is at most kRealLanes. The other lanes mean nothing.
LATENTOPS_INLINE Real load_from(const Run& run, int64_t at, int64_t count) {
  const DType whole = count == kRealLanes ? run.dense_type : DType::none;
  if (whole == DType::fp32) return load_real(reinterpret_cast<float*>(run.first), at, Whole{});
  if (whole == DType::bf16) return load_real(reinterpret_cast<Bf16*>(run.first), at, Whole{});
  if (whole != DType::fp16) [[unlikely]]
    return load_any(run.first + at * run.stride, run.stride, run.type, count);
  return load_real(reinterpret_cast<Fp16*>(run.first), at, Whole{});
}

// If it `streams`, whole Reals must start at a vector's alignment.
LATENTOPS_INLINE void store_to(const Run& run, int64_t at, int64_t count, Real real, bool streams) {
  const DType whole = count == kRealLanes ? run.dense_type : DType::none;
  if (whole == DType::fp32)
    return store_or_stream(reinterpret_cast<float*>(run.first), at, Whole{}, real, streams);
  if (whole == DType::bf16)
    return store_or_stream(reinterpret_cast<Bf16*>(run.first), at, Whole{}, real, streams);
  if (whole != DType::fp16) [[unlikely]]
    return store_any(run.first + at * run.stride, run.stride, run.type, count, real);
  store_or_stream(reinterpret_cast<Fp16*>(run.first), at, Whole{}, real, streams);
}

LATENTOPS_ISA_END
