#include "exact_attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace latentops::test {

double dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Array random_sinks(int64_t heads, Random& random) {
  if (random.one_in(2)) return {};
  const Array sinks(DType::fp32, {heads}, random.pick({Spacing::dense, Spacing::everywhere}),
                    random);
  return sinks.fill([&](int64_t head) {
    return head > 0 && random.one_in(4) ? random.pick({-kInf, -200.0, 200.0, kInf})
                                        : random.real(-1, 4);
  });
}

void ExactAttention::add(const Values& scores, const std::vector<const Values*>& rows,
                         int64_t width, double sink) {
  const double largest = scores.empty() ? 0 : std::ranges::max(scores);
  double sum = 0;
  for (const double score : scores) sum += score == -kInf ? 0 : std::exp(score - largest);
  lse_.push_back(largest + std::log(sum));
  const size_t first = out_.size();
  out_.resize(first + width);
  spread_.resize(first + width);
  for (size_t j = 0; j < scores.size(); ++j) {
    if (scores[j] == -kInf) continue;
    const double weight = std::exp(scores[j] - largest) / (sum + std::exp(sink - largest));
    for (int64_t d = 0; d < width; ++d) {
      const double term = weight * (*rows[j])[d];
      out_[first + d] += term;
      spread_[first + d] += term * term;
    }
  }
}

// The error is relative to the results' L2 norm. With very few results, they may all happen to
// cancel, so the norm is taken as at least what the terms would give if they did not.
testing::AssertionResult ExactAttention::matches(const Array& out, const Array& lse) const {
  const double allowed = out.dtype == DType::bf16 ? 5e-3 : out.dtype == DType::fp16 ? 1e-3 : 1e-5;
  if (out.elements() != std::ssize(out_)) return testing::AssertionFailure() << "another size";
  const int64_t width = out.shape[-1];
  double error = 0;
  for (int64_t i = 0; i < out.elements(); ++i) {
    error += std::pow(out.get(i) - out_[i], 2);
    if (lse_[i / width] == -kInf && out.get(i) != 0)
      return testing::AssertionFailure() << "no zero at " << i;
  }
  const double norm = std::max(dot(out_, out_), std::reduce(spread_.begin(), spread_.end()));
  if (!(error <= allowed * allowed * norm)) {
    return testing::AssertionFailure()
           << "a relative error of " << std::sqrt(error / norm) << " in " << name_of(out.dtype);
  }
  for (int64_t i = 0; lse && i < lse.elements(); ++i) {
    if (lse.get(i) == lse_[i] ||
        std::abs(lse.get(i) - lse_[i]) <= (out.dtype == DType::bf16 ? 1e-2 : 1e-4))
      continue;
    return testing::AssertionFailure()
           << "lse " << i << ": expected " << lse_[i] << ", got " << lse.get(i);
  }
  std::vector<int64_t> all(out.elements());
  std::iota(all.begin(), all.end(), 0);
  return out.only_wrote(all);
}

}  // namespace latentops::test
