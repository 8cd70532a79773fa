#include <algorithm>

#include "cpu/gemm.h"
#include "cpu/simd/functions.h"
#include "ops/conv2d_3x3/kernels.h"

// An extension for bf16 changes only the products, and takes these kernels from its base.
#if !defined(LATENTOPS_BF16_PRODUCTS)
#include "ops/conv2d_3x3/taps.h"
#include "ops/conv2d_3x3/winograd.h"

LATENTOPS_ISA_BEGIN
namespace {

template <class T>
struct Pixels {
  const std::byte* const* pixels;
  int64_t channel;
  int64_t ahead;

  LATENTOPS_INLINE Vec at(int i) const {
    const T* const from = reinterpret_cast<const T*>(pixels[i]) + channel;
    // The next patch shares its first two columns with this one.
    if (i % conv::kPatchSide >= 2) prefetch_to_l2(bytes_after(from, ahead));
    return load(from);
  }
};

template <class T>
[[gnu::noinline]] void transform_vectors(const conv::PatchJob& job, int64_t end) {
  for (int64_t channel = 0; channel < end; channel += kLanes) {
    const Spaced<float> points{job.to + channel, job.stride};
    both_ways<6, 6, of_pixels>(Pixels<T>{job.pixels.data(), job.first + channel, job.ahead},
                               points);
  }
}

// The last few channels are copied to where a whole vector can be read.
template <class T>
void transform_patch(const conv::PatchJob& job) {
  const int64_t whole = job.channels & -kLanes;
  transform_vectors<T>(job, whole);
  if (whole == job.channels) return;
  Packed copies[conv::kPoints];
  conv::PatchJob rest{.to = job.to + whole, .stride = job.stride};
  for (int i = 0; i < conv::kPoints; ++i) {
    copies[i] =
        load_bits(reinterpret_cast<const T*>(job.pixels[i]) + job.first, whole, job.channels);
    rest.pixels[i] = reinterpret_cast<const std::byte*>(&copies[i]);
  }
  transform_vectors<T>(rest, kLanes);
}

// A pixel's last vector may run into the next pixel, which is written after it.
template <class T, class Operand>
void copy_patch(const conv::PatchJob& job) {
  constexpr int64_t kStep = kVectorBytes / sizeof(Operand);
  for (int i = 0; i < conv::kPoints; ++i) {
    const T* const from = reinterpret_cast<const T*>(job.pixels[i]) + job.first;
    auto* const row = reinterpret_cast<Operand*>(job.to + i / conv::kPatchSide * job.stride);
    Operand* const to = row + i % conv::kPatchSide * job.depth;
    for (int64_t c = 0; c < job.depth; c += kStep) {
      if constexpr (std::is_same_v<Operand, float>) {
        store(to + c, load(from, c, job.channels));
      } else {
        store(to + c,
              c < job.channels ? load_bits(from, c, std::min(c + kStep, job.channels)) : Packed{});
      }
    }
  }
}

void prepare_patch(DType type, const conv::PatchJob& job) {
  if (job.form == conv::Form::direct_bf16) return copy_patch<Bf16, Bf16>(job);
  visit_float(type, [&]<class T>(T) {
    job.form == conv::Form::winograd ? transform_patch<T>(job) : copy_patch<T, float>(job);
  });
}

// A tile's results before they are rounded: a row of whole vectors for each pixel.
struct Results {
  alignas(Vec) float values[conv::kTilePixels * gemm::kMaxPanel];
  int64_t pitch;

  float* at(int64_t y, int64_t x) { return values + (y * conv::kTileSide + x) * pitch; }
};

struct Biased {
  Spaced<float> pixels;
  Vec bias;

  LATENTOPS_INLINE void set(int i, Vec value) const { pixels.set(i, value + bias); }
};

// These two serve every type, and are kept out of line so that they are compiled only once.
[[gnu::noinline]] void find_results(const conv::TileJob& job, Results& results) {
  results.pitch = round_up(job.channels, kLanes);
  for (int64_t channel = 0; channel < job.channels; channel += kLanes) {
    const Biased pixels{{results.values + channel, results.pitch}, load(job.bias + channel)};
    const Spaced<const float> sums{job.from + channel, job.stride};
    if (job.form == conv::Form::winograd) {
      both_ways<6, 4, of_products>(sums, pixels);
    } else {
      for (int i = 0; i < conv::kTilePixels; ++i) pixels.set(i, sums.at(i));
    }
  }
}

[[gnu::noinline]] void activate_results(Nonlinearity nonlinearity, Results& results) {
  for (int64_t at = 0; at < conv::kTilePixels * results.pitch; at += kRealLanes)
    store_real(results.values, at, Whole{},
               activate(nonlinearity, load_real(results.values, at, Whole{})));
}

template <class T>
LATENTOPS_INLINE T* pixel_at(const conv::Window& window, int64_t y, int64_t x) {
  return reinterpret_cast<T*>(window.first) + y * window.row_stride + x * window.column_stride;
}

template <class T>
void add_residual(const conv::TileJob& job, Results& results) {
  const int64_t stride = job.residual.channel_stride;
  const int64_t whole = stride == 1 ? job.channels & -kLanes : 0;
  for (int64_t y = 0; y < job.rows; ++y) {
    for (int64_t x = 0; x < job.columns; ++x) {
      const T* const from = pixel_at<T>(job.residual, y, x);
      float* const sums = results.at(y, x);
      for (int64_t c = 0; c < whole; c += kLanes) store(sums + c, load(sums + c) + load(from + c));
      for (int64_t c = whole; c < job.channels; ++c) sums[c] += to_float(from[c * stride]);
    }
  }
}

template <class T>
void store_tile(const conv::TileJob& given) {
  const conv::TileJob job = given;  // A copy stays in registers across the stores.
  Results results;
  find_results(given, results);
  if (job.residual.first != nullptr) add_residual<T>(given, results);
  if (job.nonlinearity != Nonlinearity::none) activate_results(job.nonlinearity, results);
  constexpr int64_t kStep = kVectorBytes / sizeof(T);
  for (int64_t c = 0; c < job.channels; c += kStep) {
    const int64_t count = std::min(job.channels - c, kStep);
    const int64_t second = count > kLanes ? kLanes : 0;
    for (int64_t y = 0; y < job.rows; ++y) {
      for (int64_t x = 0; x < job.columns; ++x) {
        const Two values = {load(results.at(y, x) + c), load(results.at(y, x) + c + second)};
        const Packed rounded = std::is_same_v<T, float> ? Packed(values.a) : pack<T>(values);
        T* const to = pixel_at<T>(job.out, y, x) + c;
        count == kStep ? store(to, rounded) : store_first(to, rounded, count * int64_t{sizeof(T)});
      }
    }
  }
}

void finish_tile(DType type, const conv::TileJob& job) {
  visit_float(type, [&]<class T>(T) { store_tile<T>(job); });
}

}  // namespace
LATENTOPS_ISA_END
#endif

namespace latentops::cpu {

template <>
const conv::Kernels& compiled<conv::Kernels, Isa::LATENTOPS_ISA_NAME>() {
  namespace isa = LATENTOPS_ISA_NAME;
#if defined(LATENTOPS_BF16_PRODUCTS)
  return compiled<conv::Kernels, isa::kBaseIsa>();
#else
  static constexpr conv::Kernels kKernels = {isa::prepare_patch, isa::prepare_taps,
                                             isa::finish_tile};
  return kKernels;
#endif
}

}  // namespace latentops::cpu
