// Rotary embedding, an octet of the result at a time.
#pragma once

#include "latentops/ops.h"
#include "latentops/simd/octet.cuh"

namespace latentops::cuda {

// Turns the first `width` values of a row, in runs of `group`. The rest stay as they are.
struct Rotation {
  RopeStyle style = RopeStyle::pairs_to_halves;
  int width = 0;
  int group = 0;

  // x(column) is an octet of the row, and cos() and sin() the angles here. The column is below
  // `width`.
  template <class OctetAt, class Cos, class Sin>
  __device__ Octet apply(int column, OctetAt x, Cos cos, Sin sin) const {
    const Terms terms = style == RopeStyle::pairs || group % (2 * kOctet) == 0
                            ? whole_terms(column, x)
                            : scattered_terms(column, x);
    const Octet by = cos();
    const Octet kept = Octet::of(
        [&](int i) { return column + i < width ? terms.kept[i] * by[i] : terms.kept[i]; });
    const Octet turn = sin();
    return Octet::of([&](int i) {
      return column + i < width ? fmaf(terms.turned[i], turn[i], kept[i]) : kept[i];
    });
  }

  // One value of the result, from x(column), which is one value of the row.
  template <class ValueAt>
  __device__ float value(int column, ValueAt x, float cos, float sin) const {
    const Pair pair = style == RopeStyle::pairs ? Pair{column & ~1, column | 1, column % 2 == 1}
                                                : pair_of(column);
    const float kept = x(pair.is_second ? pair.b : pair.a);
    const float turned = x(pair.is_second ? pair.a : pair.b);
    return fmaf(pair.is_second ? turned : -turned, sin, kept * cos);
  }

 private:
  // result = kept * cos + turned * sin
  struct Terms {
    Octet kept;
    Octet turned;
  };

  // Where the pair of a result lies, in the styles that write halves.
  struct Pair {
    int a;
    int b;
    bool is_second;
  };

  __device__ Pair pair_of(int column) const {
    const int half = group / 2;
    const int within = column < group ? column : column % group;
    const int number = within < half ? within : within - half;
    const int start = column - within;
    if (style == RopeStyle::halves) return {start + number, start + half + number, within >= half};
    return {start + 2 * number, start + 2 * number + 1, within >= half};
  }

  // The pairs of this octet fill one or two others.
  template <class OctetAt>
  __device__ Terms whole_terms(int column, OctetAt x) const {
    const Pair pair = style == RopeStyle::pairs ? Pair{column, column, false} : pair_of(column);
    const Octet first = x(pair.a);
    if (style == RopeStyle::pairs)
      return {first, Octet::of([&](int i) { return i % 2 == 0 ? -first[i ^ 1] : first[i ^ 1]; })};
    const bool is_apart = style == RopeStyle::halves;
    const Octet second = x(is_apart ? pair.b : pair.a + kOctet);
    const auto joined = [&](int i) { return i < kOctet ? first[i % kOctet] : second[i % kOctet]; };
    const Octet a = Octet::of([&](int i) { return is_apart ? first[i] : joined(2 * i); });
    const Octet b = Octet::of([&](int i) { return is_apart ? second[i] : joined(2 * i + 1); });
    return {Octet::of([&](int i) { return pair.is_second ? b[i] : a[i]; }),
            Octet::of([&](int i) { return pair.is_second ? a[i] : -b[i]; })};
  }

  template <class OctetAt>
  __device__ Terms scattered_terms(int column, OctetAt x) const {
    const auto term = [&](bool is_turned) {
      return Octet::one_by_one([&](int i) {
        const int own = column + i;
        const Pair pair = own < width ? pair_of(own) : Pair{own, own, false};
        const int from = pair.is_second == is_turned ? pair.a : pair.b;
        const float value = x(from / kOctet * kOctet).pick(from % kOctet);
        return is_turned && !pair.is_second ? -value : value;
      });
    };
    return {term(false), term(true)};
  }
};

}  // namespace latentops::cuda
