#include "attention/cpu/softmax.h"

#include "cpu/simd/functions.h"
#include "cpu/simd/transpose.h"

LATENTOPS_ISA_BEGIN
namespace {

static_assert(kChains == kKeyStep);

// Rescaling the sums takes AMX a pass of its own, unless the factor is 1. So with bf16 weights, the
// largest score is raised only when a new one exceeds it by this much, as in FlashAttention-4.
// Weights then reach e^2 and not 1, and the quotient of the sums is the same.
constexpr float kMostLag = 2;

// exp(unit * x) for unit * x <= kMostLag, within 2e-7. It is exactly 1 at 0, and 0 below 1e-30,
// which keeps subnormal numbers out of the products.
class WeightExp {
 public:
  LATENTOPS_INLINE explicit WeightExp(float unit)
      : to_base_2_(splat(unit * std::numbers::log2e_v<float>)),
        least_(-kLeastExponent / to_base_2_) {}

  LATENTOPS_INLINE Real operator()(Real x) const {
    x = at_least(x, filled(least_));
    // Adding this rounds to a whole number n, and leaves n + 100 in the low bits. As the exponent
    // of a float that is 2^(n - 27), or 0 at the least n. So no comparison has to make the zeros.
    const Real rounder = kRounder + kLeastExponent;
    const Real whole = fma(x, filled(to_base_2_), rounder);
    const Real fraction = fma(x, filled(to_base_2_), rounder - whole);
    return two_to_the_fraction(fraction, 0x1p27F) * low_bits_as_exponent(whole);
  }

  LATENTOPS_INLINE Vec operator()(Vec x) const { return (*this)(filled(x)).v[0]; }

 private:
  static constexpr float kLeastExponent = 100;

  Vec to_base_2_;
  Vec least_;
};

// What to subtract from scores. If all are -infinity, any number gives them a weight of 0.
LATENTOPS_INLINE Vec pivot_of(Vec largest) { return largest == -kInfinity ? Vec{} : largest; }

// A masked score is replaced, not added to, as it may be NaN.
void scale_and_mask(const SoftmaxJob& job, int lane) {
  const Vec masked = splat(-kInfinity);
  const Vec factor = splat(job.scale.factor);
  const int64_t width = job.scores.width;
  const int keys = job.keys;
  float* const scores = job.scores.data + lane;
  if (const float* const biases = job.bias) {
    for (int key = 0; key < keys; ++key) {
      const Vec bias = load(biases + lane + key * width);
      store(scores + key * width,
            bias == masked ? masked : load(scores + key * width) * factor + bias);
    }
  } else if (job.scale.factor != 1) {
    for (int key = 0; key < keys; ++key)
      store(scores + key * width, load(scores + key * width) * factor);
  }
  if (job.ends != nullptr) {
    const auto begins = load_as<Ints>(job.begins + lane);
    const auto ends = load_as<Ints>(job.ends + lane);
    for (int key = 0; key < keys; ++key) {
      const Ints is_seen = (begins <= key) & (ends > key);
      store(scores + key * width, is_seen ? load(scores + key * width) : masked);
    }
  }
  for (int key = keys; key % kKeyStep != 0; ++key) store(scores + key * width, masked);
}

// Rounds ties away from zero. That may spoil a NaN, but the sum keeps it.
[[maybe_unused]] LATENTOPS_INLINE Words as_bf16_pairs(Vec even, Vec odd) {
  return (Words(even) + 0x8000) >> 16 | ((Words(odd) + 0x8000) & 0xffff0000);
}

template <class Weight>
void softmax_update(const SoftmaxJob& job) {
  const int64_t width = job.scores.width;
  const int64_t end = job.keys * width;
  const WeightExp exp(job.scale.unit);
  for (int lane = 0; lane < width; lane += kLanes) {
    scale_and_mask(job, lane);
    float* const scores = job.scores.data + lane;
    const Vec before = load(job.stats.largest + lane);
    Real most = filled(before);
    for (int64_t at = 0; at < end; at += kKeyStep * width) {
#pragma GCC unroll 4
      for (int r = 0; r < kKeyStep; ++r)
        most.v[r] = larger(load(scores + at + r * width), most.v[r]);
    }
    Vec largest = larger(larger(most.v[0], most.v[1]), larger(most.v[2], most.v[3]));
    if constexpr (std::is_same_v<Weight, Bf16>)
      largest = (largest - before) * job.scale.unit < kMostLag ? before : largest;
    const Vec pivot = pivot_of(largest);

    Vec sum{};
    for (int64_t at = 0; at < end; at += kKeyStep * width) {
      Real x;
#pragma GCC unroll 4
      for (int r = 0; r < kKeyStep; ++r) x.v[r] = load(scores + at + r * width) - pivot;
      const Real weights = exp(x);
      sum += folded(weights);
      if constexpr (std::is_same_v<Weight, Bf16>) {
        store(scores + at / 2, as_bf16_pairs(weights.v[0], weights.v[1]));
        store(scores + at / 2 + width, as_bf16_pairs(weights.v[2], weights.v[3]));
      } else {
#pragma GCC unroll 4
        for (int r = 0; r < kKeyStep; ++r) store(scores + at + r * width, weights.v[r]);
      }
    }
    // Before the first key the sums are 0, and need no rescaling.
    const Vec rescale = before == -kInfinity ? splat(1) : exp(before - pivot);
    store(job.rescale + lane, rescale);
    store(job.stats.largest + lane, largest);
    store(job.stats.sum + lane, fma(load(job.stats.sum + lane), rescale, sum));
  }
}

void update_for(const SoftmaxJob& job, [[maybe_unused]] DType weights) {
#if defined(LATENTOPS_BF16_PRODUCTS)
  if (weights == DType::bf16) return softmax_update<Bf16>(job);
  compiled<SoftmaxKernels, kBaseIsa>().update(job, weights);
#else
  softmax_update<float>(job);
#endif
}

void fold_stats(SoftmaxStats total, SoftmaxStats split, int width, float unit, float* keep,
                float* take) {
  const WeightExp exp(unit);
  for (int lane = 0; lane < width; lane += kLanes) {
    const Vec ours = load(total.largest + lane);
    const Vec theirs = load(split.largest + lane);
    const Vec largest = larger(ours, theirs);
    const Vec kept = exp(ours - pivot_of(largest));
    const Vec taken = exp(theirs - pivot_of(largest));
    store(total.largest + lane, largest);
    store(total.sum + lane, fma(load(split.sum + lane), taken, load(total.sum + lane) * kept));
    store(keep + lane, kept);
    store(take + lane, taken);
  }
}

constexpr SoftmaxKernels kSoftmaxKernels = {update_for, fold_stats, transpose_words};

}  // namespace
LATENTOPS_ISA_END

namespace latentops::cpu {

template <>
const SoftmaxKernels& compiled<SoftmaxKernels, Isa::LATENTOPS_ISA_NAME>() {
  return LATENTOPS_ISA_NAME::kSoftmaxKernels;
}

}  // namespace latentops::cpu
