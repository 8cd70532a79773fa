#include "cuda/ptx.h"
#include "support.h"
#include "tile_product.h"

namespace {

using namespace latentops::cuda;

constexpr int kSide = 16;
constexpr int kPitch = kSide + 8;  // The padding spreads eight rows over all the banks.

template <class T>
struct Stage {
  T a[kSide][kPitch];
  T b[kSide][kPitch];
};

// A warp for each 16 rows. It copies the next step of the depth while it multiplies this one.
template <class T>
__global__ void product_kernel(const T* a, const T* b, float* out, int rows, int depth) {
  auto* const stages = reinterpret_cast<Stage<T>*>(shared_memory());
  const int lane = static_cast<int>(threadIdx.x);
  const int first_row = static_cast<int>(blockIdx.x) * kSide;
  const int row = lane % kSide;
  const int column = lane / kSide * 8;
  const bool has_row = first_row + row < rows;
  const auto fetch = [&](int k) {
    if (k < depth) {
      Stage<T>& stage = stages[k / kSide % 2];
      const T* from = has_row ? a + (first_row + row) * depth + k + column : a;
      copy_async(&stage.a[row][column], from, has_row);
      copy_async(&stage.b[row][column], b + (k + row) * kSide + column, true);
    }
    commit_copies();
  };

  float sums[2][4] = {};
  fetch(0);
  for (int k = 0; k < depth; k += kSide) {
    fetch(k + kSide);
    wait_for_copies<1>();
    __syncwarp();
    const Stage<T>& stage = stages[k / kSide % 2];
    const Fragments left = load_fragments<false>(&stage.a[row][column]);
    const Fragments right = load_fragments<true>(&stage.b[row][column]);
    multiply_add<T>(sums[0], left, right.pair[0], right.pair[1]);
    multiply_add<T>(sums[1], left, right.pair[2], right.pair[3]);
  }
  for (int i = 0; i < 8; ++i) {
    const int out_row = first_row + lane / 4 + i % 4 / 2 * 8;
    if (out_row < rows)
      out[out_row * kSide + i / 4 * 8 + lane % 4 * 2 + i % 2] = sums[i / 4][i % 4];
  }
}

}  // namespace

template <class T>
cudaError_t tile_product(const T* a, const T* b, float* out, int rows, int depth) {
  const Launch launch{.blocks = (rows + kSide - 1) / kSide, .shared_bytes = 2 * sizeof(Stage<T>)};
  return launch(product_kernel<T>, a, b, out, rows, depth);
}

template cudaError_t tile_product(const __half*, const __half*, float*, int, int);
template cudaError_t tile_product(const __nv_bfloat16*, const __nv_bfloat16*, float*, int, int);
