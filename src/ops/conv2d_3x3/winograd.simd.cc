// Each transform is one along the columns, and then the same along the rows.
#include <algorithm>

#include "cpu/gemm.h"
#include "cpu/simd/functions.h"
#include "ops/conv2d_3x3/winograd.h"

LATENTOPS_ISA_BEGIN
namespace {

template <int kCount>
struct Line {
  Vec v[kCount];
};

[[maybe_unused]] LATENTOPS_INLINE Line<6> of_pixels(const Line<6>& line) {
  const Vec(&d)[6] = line.v;
  const Vec even_of_1 = fma(d[2], splat(-4), d[4]);
  const Vec odd_of_1 = fma(d[1], splat(-4), d[3]);
  const Vec even_of_2 = d[4] - d[2];
  const Vec half_odd_of_2 = d[3] - d[1];
  return {{fma(d[0] - d[2], splat(4), even_of_2), even_of_1 + odd_of_1, even_of_1 - odd_of_1,
           fma(half_odd_of_2, splat(2), even_of_2), fma(half_odd_of_2, splat(-2), even_of_2),
           fma(half_odd_of_2, splat(-4), d[5] - d[3])}};
}

LATENTOPS_INLINE Line<6> of_taps(const Line<3>& line) {
  const Vec(&g)[3] = line.v;
  const Vec even_of_1 = g[0] + g[2];
  const Vec even_of_2 = fma(g[2], splat(4), g[0]);
  return {{g[0] * 0.25F, (even_of_1 + g[1]) * (-1 / 6.0F), (even_of_1 - g[1]) * (-1 / 6.0F),
           fma(g[1], splat(2), even_of_2) * (1 / 24.0F),
           fma(g[1], splat(-2), even_of_2) * (1 / 24.0F), g[2]}};
}

LATENTOPS_INLINE Line<4> of_products(const Line<6>& line) {
  const Vec(&m)[6] = line.v;
  const Vec even_of_1 = m[1] + m[2];
  const Vec odd_of_1 = m[1] - m[2];
  const Vec even_of_2 = m[3] + m[4];
  const Vec odd_of_2 = m[3] - m[4];
  return {{m[0] + even_of_1 + even_of_2, fma(odd_of_2, splat(2), odd_of_1),
           fma(even_of_2, splat(4), even_of_1), fma(odd_of_2, splat(8), odd_of_1) + m[5]}};
}

// Squares are row-major. `source.at(i)` gives the input, and `target.set(i, value)` takes the
// result.
template <int kFrom, int kTo, Line<kTo> (*kAlong)(const Line<kFrom>&), class Source, class Target>
LATENTOPS_INLINE void both_ways(const Source& source, Target& target) {
  Line<kFrom> rows[kTo];
#pragma GCC unroll 6
  for (int column = 0; column < kFrom; ++column) {
    Line<kFrom> line;
#pragma GCC unroll 6
    for (int row = 0; row < kFrom; ++row) line.v[row] = source.at(row * kFrom + column);
    const Line<kTo> done = kAlong(line);
#pragma GCC unroll 6
    for (int row = 0; row < kTo; ++row) rows[row].v[column] = done.v[row];
  }
#pragma GCC unroll 6
  for (int row = 0; row < kTo; ++row) {
    const Line<kTo> done = kAlong(rows[row]);
#pragma GCC unroll 6
    for (int column = 0; column < kTo; ++column) target.set(row * kTo + column, done.v[column]);
  }
}

template <class Float>
struct Spaced {
  Float* first;
  int64_t stride;

  LATENTOPS_INLINE Vec at(int i) const { return load(first + i * stride); }
  LATENTOPS_INLINE void set(int i, Vec value) const { store(first + i * stride, value); }
};

template <class T>
struct Pixels {
  const std::byte* const* pixels;
  int64_t channel;

  LATENTOPS_INLINE Vec at(int i) const {
    return load(reinterpret_cast<const T*>(pixels[i]) + channel);
  }
};

template <class T>
[[gnu::noinline]] void transform_vectors(const PatchJob& job, int64_t end) {
  for (int64_t channel = 0; channel < end; channel += kLanes) {
    const Spaced<float> points{job.to + channel, job.stride};
    both_ways<6, 6, of_pixels>(Pixels<T>{job.pixels.data(), channel}, points);
  }
}

// The last few channels are copied to where a whole vector can be read.
template <class T>
void transform_patch(const PatchJob& job) {
  const int64_t whole = job.channels & -kLanes;
  transform_vectors<T>(job, whole);
  if (whole == job.channels) return;
  Packed copies[kPoints];
  PatchJob rest{.to = job.to + whole, .stride = job.stride};
  for (int i = 0; i < kPoints; ++i) {
    copies[i] = load_bits(reinterpret_cast<const T*>(job.pixels[i]), whole, job.channels);
    rest.pixels[i] = reinterpret_cast<const std::byte*>(&copies[i]);
  }
  transform_vectors<T>(rest, kLanes);
}

// A tile's results before they are rounded: a row of whole vectors for each pixel.
struct Results {
  static constexpr int kPixels = kTileSide * kTileSide;

  alignas(Vec) float values[kPixels * gemm::kMaxPanel];
  int64_t pitch;

  float* row(int pixel) { return values + pixel * pitch; }
};

struct Biased {
  Spaced<float> pixels;
  Vec bias;

  LATENTOPS_INLINE void set(int i, Vec value) const { pixels.set(i, value + bias); }
};

// These two serve every type, and are kept out of line so that they are compiled only once.
[[gnu::noinline, maybe_unused]] void find_results(const TileJob& job, Results& results) {
  results.pitch = round_up(job.channels, kLanes);
  for (int64_t channel = 0; channel < job.channels; channel += kLanes) {
    const Biased pixels{{results.values + channel, results.pitch}, load(job.bias + channel)};
    both_ways<6, 4, of_products>(Spaced<const float>{job.from + channel, job.stride}, pixels);
  }
}

[[gnu::noinline, maybe_unused]] void activate_results(Nonlinearity nonlinearity, Results& results) {
  for (int64_t at = 0; at < Results::kPixels * results.pitch; at += kRealLanes)
    store_real(results.values, at, Whole{},
               activate(nonlinearity, load_real(results.values, at, Whole{})));
}

template <class T>
void add_residuals(const TileJob& job, Results& results) {
  const int64_t stride = job.residual_stride;
  const int64_t whole = stride == 1 ? job.channels & -kLanes : 0;
  for (int i = 0; i < Results::kPixels; ++i) {
    if (job.residuals[i] == nullptr) continue;
    const T* const from = reinterpret_cast<const T*>(job.residuals[i]) + job.first * stride;
    float* const row = results.row(i);
    for (int64_t c = 0; c < whole; c += kLanes) store(row + c, load(row + c) + load(from + c));
    for (int64_t c = whole; c < job.channels; ++c) row[c] += to_float(from[c * stride]);
  }
}

template <class T>
void transform_tile(const TileJob& job) {
  Results results;
  find_results(job, results);
  // A tile's first pixel is always inside the image.
  if (job.residuals[0] != nullptr) add_residuals<T>(job, results);
  if (job.nonlinearity != Nonlinearity::none) activate_results(job.nonlinearity, results);
  constexpr int64_t kStep = kVectorBytes / sizeof(T);
  for (int64_t c = 0; c < job.channels; c += kStep) {
    const int64_t count = std::min(job.channels - c, kStep);
    const int64_t second = count > kLanes ? kLanes : 0;
    for (int i = 0; i < Results::kPixels; ++i) {
      if (job.pixels[i] == nullptr) continue;
      const Two values = {load(results.row(i) + c), load(results.row(i) + c + second)};
      const Packed rounded = std::is_same_v<T, float> ? Packed(values.a) : pack<T>(values);
      T* const to = reinterpret_cast<T*>(job.pixels[i]) + job.first + c;
      count == kStep ? store(to, rounded) : store_first(to, rounded, count * int64_t{sizeof(T)});
    }
  }
}

struct Trimmed {
  const TapsJob& job;
  int64_t channel;

  LATENTOPS_INLINE void set(int i, Vec value) const {
    float* const row = job.to + i * job.stride;
    channel + kLanes <= job.channels ? store(row + channel, value)
                                     : store(row, channel, job.channels, value);
  }
};

void transform_taps(const TapsJob& job) {
  for (int64_t channel = 0; channel < job.channels; channel += kLanes) {
    const Trimmed points{job, channel};
    both_ways<3, 6, of_taps>(Spaced<const float>{job.taps + channel, gemm::kMaxPanel}, points);
  }
}

}  // namespace
LATENTOPS_ISA_END

namespace latentops::cpu {

template <>
const WinogradKernels& compiled<WinogradKernels, Isa::LATENTOPS_ISA_NAME>() {
  namespace isa = LATENTOPS_ISA_NAME;
  static constexpr WinogradKernels kKernels = {
      [](DType type) {
        return visit_float(type, [&]<class T>(T) -> TransformPatch {
          if constexpr (isa::kIsInherited<float>) {
            return compiled<WinogradKernels, isa::kBaseIsa>().patch(type);
          } else {
            return isa::transform_patch<T>;
          }
        });
      },
      [](DType type) {
        return visit_float(type, [&]<class T>(T) -> TransformTile {
          if constexpr (isa::kIsInherited<T>) {
            return compiled<WinogradKernels, isa::kBaseIsa>().tile(type);
          } else {
            return isa::transform_tile<T>;
          }
        });
      },
      isa::transform_taps};
  return kKernels;
}

}  // namespace latentops::cpu
