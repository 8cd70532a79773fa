// The store kernel: normalise, scale, round, and put the bytes in place.
#pragma once

#include <limits>
#include <utility>

#include "cpu/rows.h"
#include "cpu/rows/rms_norm.h"
#include "cpu/simd/simd.h"

LATENTOPS_ISA_BEGIN

// Makes one vector of stored values, from the same columns of any row.
template <class From, class To, bool kNormalises, class End>
class Encoder {
 public:
  // The values in one vector of To.
  static constexpr int64_t kStep = kVectorBytes / sizeof(To);

  LATENTOPS_INLINE Encoder(const float* gamma, const float* scale, const float* offset, int64_t at,
                           End end)
      : at_(at), end_(end) {
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      if constexpr (kNormalises) gamma_[i] = load(gamma, at + i * kLanes, end);
      if constexpr (sizeof(To) == 1) {
        scale_[i] = load(scale, at + i * kLanes, end);
        offset_[i] = load(offset, at + i * kLanes, end);
      }
    }
  }

  LATENTOPS_INLINE Packed operator()(const From* x, Vec factor) const {
    if constexpr (std::is_same_v<From, To> && !kNormalises) {
      return load_bits(x, at_, end_);
    } else if constexpr (kVectors == 1) {
      return Packed(finish(load(x, at_, end_), factor, 0));
    } else if constexpr (kVectors == 2) {
      return pack<To>(two(x, factor, 0));
    } else {
      return pack<To>(two(x, factor, 0), two(x, factor, 2));
    }
  }

 private:
  static constexpr int kVectors = kStep / kLanes;

  LATENTOPS_INLINE Two two(const From* x, Vec factor, int i) const {
    const Two values = load_two(x, at_ + i * kLanes, end_);
    return {finish(values.a, factor, i), finish(values.b, factor, i + 1)};
  }

  LATENTOPS_INLINE Vec finish(Vec value, Vec factor, int i) const {
    if constexpr (kNormalises) value = value * factor * gamma_[i];
    if constexpr (sizeof(To) == 1) value = fma(value, scale_[i], offset_[i]);
    return value;
  }

  int64_t at_;
  End end_;
  Vec gamma_[kVectors];
  Vec scale_[kVectors];
  Vec offset_[kVectors];
};

#if LATENTOPS_VECTOR_BYTES > 16 && !defined(LATENTOPS_ISA_AVX512_BF16)
// The usual case, on x86 without an instruction that rounds to bf16. It is quickest to leave each
// value in its own lane: the even and the odd values of the words go to two vectors, and back.
template <class End>
class Encoder<Bf16, Bf16, true, End> {
 public:
  static constexpr int64_t kStep = 2 * kLanes;

  LATENTOPS_INLINE Encoder(const float* gamma, const float* /*scale*/, const float* /*offset*/,
                           int64_t at, End end)
      : at_(at), end_(end), gamma_(load_pairs(gamma, at, end)) {
    // Rounding up could carry a NaN into the sign bit. Only gamma's can have low bits to round.
    if (any_nan(gamma_.a, gamma_.b)) [[unlikely]] {
      constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
      gamma_ = {gamma_.a == gamma_.a ? gamma_.a : splat(kNan),
                gamma_.b == gamma_.b ? gamma_.b : splat(kNan)};
    }
  }

  LATENTOPS_INLINE Packed operator()(const Bf16* x, Vec factor) const {
    const Two pairs = load_pairs(x, at_, end_);
    return to_bf16_pairs(pairs.a * factor * gamma_.a, pairs.b * factor * gamma_.b);
  }

 private:
  int64_t at_;
  End end_;
  Two gamma_;
};
#endif

// Prefetches the rows to come one after another, since memory is fastest read in order.
template <class T>
class ReadAhead {
 public:
  LATENTOPS_INLINE ReadAhead(const T* x, const Rows& rows, int64_t width)
      : next_(rows.lookahead == 0 ? nullptr : bytes_after(x, rows.lookahead)),
        stride_(rows.stride),
        width_(width) {}

  template <int64_t kCount>
  LATENTOPS_INLINE void ask_for() {
    if (next_ == nullptr) return;
    prefetch<kCount>(next_, at_ * int64_t{sizeof(T)});
    at_ += kCount;
    if (at_ < width_) return;
    at_ = 0;
    next_ = bytes_after(next_, stride_);
  }

 private:
  const T* next_;
  int64_t stride_;
  int64_t width_;
  int64_t at_ = 0;
};

struct Nothing {
  LATENTOPS_INLINE void operator()(int /*r*/, int64_t /*at*/) const {}
};

// Sums a group's squares, kStep values at a time, in the same order as sum_squares().
template <class T, int64_t kStep>
struct SquareSums {
  const T* x;
  int64_t stride;
  Vec sum[kRowGroup] = {};

  LATENTOPS_INLINE void operator()(int r, int64_t at) {
#pragma GCC unroll 2
    for (int64_t i = 0; i < kStep; i += 2 * kLanes)
      sum[r] = add_squares(bytes_after(x, r * stride), at + i, Whole{}, sum[r]);
  }
};

// Where a row's byte lies, from its first.
LATENTOPS_INLINE int64_t place_of(uint64_t byte, int64_t chunk_stride) {
  return static_cast<int64_t>(byte / kChunkBytes * chunk_stride + byte % kChunkBytes);
}

template <StoreMode kMode, bool kInChunks, int kRows>
LATENTOPS_INLINE void put_each(std::byte* const (&rows)[kRows], int64_t at, int64_t chunk_stride,
                               const Packed (&vectors)[kRows]) {
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
    kInChunks ? put_chunks<kMode>(rows[r] + at, chunk_stride, vectors[r])
              : put<kMode>(rows[r] + at, vectors[r]);
  }
}

// Puts a vector at the same byte of each row, in any mode and layout. The branches are well
// predicted, and such stores wait for memory anyway. A kernel for each case would take minutes to
// compile.
template <int kRows>
LATENTOPS_INLINE void put_column(StoreMode mode, std::byte* const (&rows)[kRows], int64_t byte,
                                 int64_t chunk_stride, const Packed (&vectors)[kRows]) {
  const int64_t at = place_of(byte, chunk_stride);
  if (!kCanStream || mode == StoreMode::cached) {
    put_each<StoreMode::cached, true>(rows, at, chunk_stride, vectors);
  } else if (mode == StoreMode::stream_16) {
    put_each<StoreMode::stream_16, true>(rows, at, chunk_stride, vectors);
  } else if (kVectorBytes > kChunkBytes && chunk_stride != kChunkBytes) {
    put_each<StoreMode::stream, true>(rows, at, chunk_stride, vectors);
  } else {
    put_each<StoreMode::stream, false>(rows, at, chunk_stride, vectors);
  }
}

template <class From, class To, bool kNormalises>
struct Store {
  template <class End>
  using Encode = Encoder<From, To, kNormalises, End>;
  static constexpr int64_t kStep = Encode<Whole>::kStep;

  // Contiguous rows are streamed a whole cache line at a time. With half-written lines of four
  // scattered rows in its write-combining buffers, a Zen 3 takes three times as long. Where one
  // vector fills a line, this loop only avoids put_column's branches, which cost 5% on Zen 5.
  // Returns how many values it has done.
  template <StoreMode kMode, class Also>
  LATENTOPS_INLINE static int64_t lines(const StoreJob& job, const From* x,
                                        const Vec (&factor)[kRowGroup],
                                        std::byte* const (&to)[kRowGroup], ReadAhead<From>& ahead,
                                        Also& also) {
    constexpr bool kHasTwoHalves = kVectorBytes < kLineBytes;
    constexpr int64_t kLine = kLineBytes / sizeof(To);
    const int64_t stride = job.x.stride;
    const int64_t end = job.width & -kLine;
    const float* const gamma = job.gamma;
    const float* const scale = job.scale;
    const float* const offset = job.offset;
    for (int64_t at = 0; at < end; at += kLine) {
      ahead.template ask_for<kLine * kRowGroup>();
      const Encode<Whole> low(gamma, scale, offset, at, {});
      const Encode<Whole> high(gamma, scale, offset, at + kLine - kStep, {});
#pragma GCC unroll 4
      for (int r = 0; r < kRowGroup; ++r) {
        also(r, at);
        if constexpr (kHasTwoHalves) also(r, at + kStep);
        const Packed first = low(bytes_after(x, r * stride), factor[r]);
        const Packed second = high(bytes_after(x, r * stride), factor[r]);
        put<kMode>(to[r] + at * sizeof(To), first);
        if constexpr (kHasTwoHalves) put<kMode>(to[r] + at * sizeof(To) + kVectorBytes, second);
      }
    }
    return end;
  }

  // The full vectors of kRows rows, column by column. Where neighbouring rows' chunks share a cache
  // line, that order fills the line at once. Calls also(r, at) before each vector.
  // kPlain promises contiguous rows and cached stores.
  template <int kRows, bool kPlain, class Also>
  LATENTOPS_INLINE static void vectors(const StoreJob& job, const From* x, Four factors, int first,
                                       Also& also) {
    const int64_t stride = job.x.stride;
    const int64_t end = job.width & -kStep;
    const float* const gamma = job.gamma;
    const float* const scale = job.scale;
    const float* const offset = job.offset;
    const int64_t chunk_stride = job.chunk_stride;
    const StoreMode mode = job.mode;
    std::byte* to[kRows];
    ReadAhead<From> ahead(x, job.x, end);
    Vec factor[kRows];
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      to[r] = job.to[first + r];
      factor[r] = splat(factors[r]);
    }
    int64_t at = 0;
    if constexpr (!kPlain && kRows > 1 && 2 * kVectorBytes >= kLineBytes) {
      if (chunk_stride == kChunkBytes && mode == StoreMode::stream) {
        at = lines<StoreMode::stream>(job, x, factor, to, ahead, also);
      } else if (chunk_stride == kChunkBytes && mode == StoreMode::stream_16) {
        at = lines<StoreMode::stream_16>(job, x, factor, to, ahead, also);
      }
    }
    for (; at < end; at += kStep) {
      ahead.template ask_for<kRows * kStep>();
      const Encode<Whole> encode(gamma, scale, offset, at, {});
      Packed stored[kRows];
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        also(r, at);
        stored[r] = encode(bytes_after(x, r * stride), factor[r]);
        if constexpr (kPlain) store(to[r] + at * sizeof(To), stored[r]);
      }
      if constexpr (!kPlain) put_column(mode, to, at * sizeof(To), chunk_stride, stored);
    }
  }

  // What is left after the full vectors. Chunked rows are whole chunks long, so this is in one.
  [[gnu::noinline]] static void tail(const StoreJob& job, Measured<From> row, std::byte* to) {
    const int64_t at = job.width & -kStep;
    const Encode<int64_t> encode(job.gamma, job.scale, job.offset, at, job.width);
    store_first(to + place_of(at * sizeof(To), job.chunk_stride), encode(row.x, splat(row.factor)),
                (job.width - at) * int64_t{sizeof(To)});
  }

  template <bool kPlain>
  [[gnu::noinline]] static void one_by_one(StoreJob& job, int first, int count) {
    for (int r = first; r < first + count; ++r) {
      if (job.to[r] == nullptr) continue;
      const auto row =
          kNormalises ? measure_row<From>(job, r) : Measured<From>{job.x.row<From>(r), 1};
      const Nothing nothing;
      vectors<1, kPlain>(job, row.x, Four{row.factor}, r, nothing);
      if (job.width % kStep != 0) tail(job, row, job.to[r]);
    }
  }

  // Chunked rows that are not neighbours share no cache lines, and are faster one by one.
  template <bool kPlain>
  LATENTOPS_INLINE static bool suit_a_group(const StoreJob& job, int first) {
    std::byte* const* const to = &job.to[first];
    return to[0] != nullptr && to[1] != nullptr && to[2] != nullptr && to[3] != nullptr &&
           (kPlain || job.chunk_stride == kChunkBytes || to[1] == to[0] + kChunkBytes);
  }

  // While one group is stored, the next is measured. That work fills the time that the stores
  // wait for memory, and its square root is ready before it is needed.
  template <bool kPlain>
  static void group(StoreJob& job, int first, int count) {
    const From* x = job.x.row<From>(first);
    const bool measured = std::exchange(job.measured_rows, nullptr) == x;
    if (count < kRowGroup || job.width % kStep != 0 || !suit_a_group<kPlain>(job, first)) {
      return one_by_one<kPlain>(job, first, count);
    }
    Four factors{};
    if constexpr (kNormalises) {
      factors = measured ? load_as<Four>(job.factors.data()) : measure_group<From>(job, first);
      if (factors[0] == 0) return one_by_one<kPlain>(job, first, count);
    }
    if constexpr (kNormalises && kStep >= 2 * kLanes) {
      const bool has_next = first + 2 * kRowGroup <= job.x.count;
      SquareSums<From, kStep> next{has_next ? job.x.row<From>(first + kRowGroup) : x, job.x.stride};
      vectors<kRowGroup, kPlain>(job, x, factors, first, next);
      if (!has_next) return;
      store(job.factors.data(),
            factors_of(sums(next.sum[0], next.sum[1], next.sum[2], next.sum[3]), job));
      job.measured_rows = next.x;
    } else {
      const Nothing nothing;
      vectors<kRowGroup, kPlain>(job, x, factors, first, nothing);
    }
  }

  static StoreRows pick(bool is_plain) {
    // Where software converts each value, that takes all the time, and groups would gain nothing.
    if constexpr (kThisIsa == Isa::portable &&
                  ((sizeof(To) == 1 && !std::is_same_v<To, int8_t>) || std::is_same_v<To, Fp16> ||
                   std::is_same_v<From, Fp16>) &&
                  (kNormalises || !std::is_same_v<From, To>)) {
      return one_by_one<false>;
    } else {
      return is_plain ? group<true> : group<false>;
    }
  }
};

inline StoreRows pick_store(const StoreKind& kind) {
  return visit_float(kind.from, [&]<class From>(From) {
    return visit_stored(kind.to, [&]<class To>(To) -> StoreRows {
      if constexpr (kMixesHalves<From, To>) {
        no_kernel_for("fp16 mixed with bf16");
      } else {
        if constexpr (!kIsInherited<From, To>) {
          if (kind.normalises) return Store<From, To, true>::pick(kind.is_plain);
        }
        // Without a norm nothing is squared, so only the rounding to `To` can differ.
        if constexpr (kIsInherited<To>) {
          return compiled<RowKernels, kBaseIsa>().store(kind);
        } else {
          return Store<From, To, false>::pick(kind.is_plain);
        }
      }
    });
  });
}

LATENTOPS_ISA_END
