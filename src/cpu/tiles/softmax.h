// The online softmax, and the indexer's sum over heads.
#pragma once

#include <numbers>

#include "cpu/simd/simd.h"
#include "cpu/tiles.h"

LATENTOPS_ISA_BEGIN

// exp(x) for x <= 0, within 2e-7. It is exactly 1 at 0, and 0 below 1e-30, which keeps
// subnormal numbers out of the products.
LATENTOPS_INLINE Vec exp_of_negative(Vec x) {
  const Vec log2_e = splat(std::numbers::log2e_v<float>);
  const Vec rounder = splat(0x1.8p23F + 127);  // leaves the biased exponent in the low bits
  const Vec whole = fma(x, log2_e, rounder);
  const Vec f = fma(x, log2_e, rounder - whole);
  Vec power = fma(f, splat(1.3264727e-3F), splat(9.6715130e-3F));  // 2^f, for |f| <= 1/2
  power = fma(power, f, splat(5.5507337e-2F));
  power = fma(power, f, splat(2.4022242e-1F));
  power = fma(power, f, splat(6.9314698e-1F));  // NOLINT(modernize-use-std-numbers): fitted
  power = fma(power, f, splat(1));
  return x < -69 ? Vec{} : power * Vec(Words(whole) << 23);
}

// What to subtract from scores. If all are -infinity, any number gives them a weight of 0.
LATENTOPS_INLINE Vec pivot_of(Vec largest) { return largest == -kInfinity ? Vec{} : largest; }

// A masked score is replaced, not added to, as it may be NaN.
inline void apply_masks(const WeighJob& job, int lane) {
  const Vec masked = splat(-kInfinity);
  const int64_t width = job.scores.width;
  float* const scores = job.scores.data + lane;
  for (int key = 0; job.bias != nullptr && key < job.count; ++key) {
    const Vec bias = load(job.bias + lane + key * width);
    store(scores + key * width, bias == masked ? masked : load(scores + key * width) + bias);
  }
  if (job.visible != nullptr) {
    const auto visible = load_as<Ints>(job.visible + lane);
    for (int key = 0; key < job.count; ++key)
      store(scores + key * width, visible > key ? load(scores + key * width) : masked);
  }
  for (int key = job.count; key % kRowStep != 0; ++key) store(scores + key * width, masked);
}

template <class Operand>
void weigh(const WeighJob& job) {
  const int64_t width = job.scores.width;
  const int64_t end = job.count * width;
  for (int lane = 0; lane < width; lane += kLanes) {
    apply_masks(job, lane);
    float* const scores = job.scores.data + lane;
    const Vec before = load(job.softmax.largest() + lane);
    Vec most[kRowStep] = {before, before, before, before};
    for (int64_t at = 0; at < end; at += kRowStep * width) {
#pragma GCC unroll 4
      for (int r = 0; r < kRowStep; ++r) most[r] = larger(load(scores + at + r * width), most[r]);
    }
    const Vec largest = larger(larger(most[0], most[1]), larger(most[2], most[3]));
    const Vec pivot = pivot_of(largest);

    Vec sum{};
    for (int64_t at = 0; at < end; at += 2 * width) {
      const Vec even = exp_of_negative(load(scores + at) - pivot);
      const Vec odd = exp_of_negative(load(scores + at + width) - pivot);
      sum += even + odd;
      if constexpr (std::is_same_v<Operand, Bf16>) {
        // This may spoil a NaN, but the sum keeps it.
        store(scores + at / 2, (Words(even) + 0x8000) >> 16 | ((Words(odd) + 0x8000) & 0xffff0000));
      } else {
        store(scores + at, even);
        store(scores + at + width, odd);
      }
    }
    const Vec rescale = exp_of_negative(before - pivot);
    store(job.rescale + lane, rescale);
    store(job.softmax.largest() + lane, largest);
    store(job.softmax.sum() + lane, fma(load(job.softmax.sum() + lane), rescale, sum));
  }
}

inline void fold_softmax(Softmax total, Softmax part, int64_t columns) {
  const int64_t width = total.state.width;
  Vec keep[kMaxPanel / kLanes];
  Vec take[kMaxPanel / kLanes];
  for (int lane = 0; lane < width; lane += kLanes) {
    const Vec ours = load(total.largest() + lane);
    const Vec theirs = load(part.largest() + lane);
    const Vec largest = larger(ours, theirs);
    store(total.largest() + lane, largest);
    keep[lane / kLanes] = exp_of_negative(ours - pivot_of(largest));
    take[lane / kLanes] = exp_of_negative(theirs - pivot_of(largest));
  }
  // The sum is the row before the columns.
  float* to = total.sum();
  const float* from = part.sum();
  for (int64_t row = 0; row <= columns; ++row) {
    for (int v = 0; v < width / kLanes; ++v, to += kLanes, from += kLanes)
      store(to, fma(load(from), take[v], load(to) * keep[v]));
  }
}

inline void normalise(Softmax softmax, int64_t columns) {
  const Panel out = softmax.out();
  for (int lane = 0; lane < out.width; lane += kLanes) {
    const Vec sum = load(softmax.sum() + lane);
    const Vec factor = 1 / sum;
    const Ints has_keys = sum != 0;
#pragma GCC unroll 4
    for (int64_t column = 0; column < columns; ++column) {
      float* at = out.row(column) + lane;
      store(at, Ints(load(at) * factor) & has_keys);
    }
  }
}

template <int... kLane>
LATENTOPS_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...> /*lanes*/) {
  return Ints{kLane...};
}

inline void add_rectified(Panel scores, int lanes, int count, const float* scales,
                          const float* weights, float* totals) {
  for (int key = 0; key < count; key += kRowStep) {
    Vec sum[kRowStep] = {};
    for (int lane = 0; lane < scores.width; lane += kLanes) {
      const Vec weight = load(weights + lane);
      // A spare lane's query is zero, which makes NaN of an infinite key.
      const Ints is_used = lane_numbers(kEachLane) < lanes - lane;
#pragma GCC unroll 4
      for (int r = 0; r < kRowStep; ++r) {
        const Vec score = load(scores.row(key + r) + lane) * scales[key + r];
        sum[r] = fma(Vec(Ints(larger(Vec{}, score)) & is_used), weight, sum[r]);
      }
    }
    store(totals + key, load_as<Four>(totals + key) + sums(sum[0], sum[1], sum[2], sum[3]));
  }
}

LATENTOPS_ISA_END
