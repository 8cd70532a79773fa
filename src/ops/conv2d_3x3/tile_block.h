// A block of tiles: their patches, as the A of the products, and the store of their results.
#pragma once

#include <algorithm>

#include "ops/conv2d_3x3/plan.h"

namespace latentops::ops::conv2d_3x3 {

// The patches are laid out so that each product reads one run of memory:
//
//   Winograd, packed weights   [36 points][tiles][Cin]
//   Winograd                   [slices][36 points][tiles][a slice]
//   The direct forms           [slices][6 rows][tiles][6 pixels][a slice]
//
// A point or a row is called a part.
class TileBlock {
 public:
  TileBlock(const Plan& plan, Arena& arena)
      : plan_(plan),
        pitch_(is_packed(plan.args.weight) ? spread(plan.inputs)
                                           : round_up(plan.inputs_in(0), cpu::gemm::kMaxLanes)),
        point_stride_(spread(plan.block * pitch_)),
        patches_(arena.take<float>((is_packed(plan.args.weight) ? 1 : plan.slices()) *
                                   conv::kPoints * point_stride_)),
        corners_(arena.take<Corner>(plan.block)),
        rows_(arena.take<const std::byte*>(plan.block * conv::kTilePixels)),
        gathered_(
            arena.take(is_dense_ ? 0 : conv::kPoints * plan.inputs * size_of(plan.args.x.dtype))) {}

  void load(int64_t first, int64_t count) {
    const Tensor& x = plan_.args.x;
    const int64_t across = ceil_div(side_of(plan_.args, 2), conv::kTileSide);
    const int64_t down = ceil_div(side_of(plan_.args, 1), conv::kTileSide);
    count_ = count;
    listed_words_ = 0;
    conv::PatchJob job{.form = plan_.form, .stride = part_stride()};
    job.ahead = conv::kTileSide * byte_stride(x, 2);
    for (int64_t t = 0; t < count; ++t) {
      const int64_t tile = first + t;
      corners_[t] = {tile / across / down, tile / across % down * conv::kTileSide,
                     tile % across * conv::kTileSide};
      if (plan_.inputs > 0) find_pixels(corners_[t], job);
      for (int64_t slice = 0; slice < plan_.slices(); ++slice) {
        job.first = slice * kSliceDepth;
        job.channels = plan_.inputs_in(slice);
        job.depth = plan_.depth_of(slice);
        job.to = patches_of(slice, 0) + t * tile_stride();
        plan_.kernels->patch(x.dtype, job);
      }
    }
  }

  // Of A. Winograd has a row for each tile. The direct forms have [16 pixels][tiles], which keeps
  // neighbouring rows evenly spaced, as AMX needs.
  int row_count() const {
    return static_cast<int>(plan_.is_direct() ? count_ * conv::kTilePixels
                                              : round_up(count_, kTileStep));
  }

  cpu::gemm::Rows rows(int64_t slice, int64_t part) {
    if (listed_words_ != plan_.words_in(slice)) list_rows(plan_.words_in(slice));
    return {rows_, (patches_of(slice, part) - patches_) * cpu::gemm::kWordBytes,
            plan_.gemm->operand};
  }

  // Lists share `number` of `shares` of the memory of a part.
  void ask_for(int64_t slice, int64_t part, cpu::PrefetchList& ahead, int64_t number = 0,
               int64_t shares = 1) const {
    const int64_t words = count_ * tile_stride() / shares;
    ahead.add(patches_of(slice, part) + number * words, words * cpu::gemm::kWordBytes);
  }

  // Each point or pixel of `sums` is [tiles][the panel's width]. Winograd's points are
  // `point_stride` apart.
  void store(const float* sums, int64_t point_stride, int64_t panel) const {
    const Args& args = plan_.args;
    const int64_t width = plan_.width_of(panel);
    const int64_t channel = panel * plan_.gemm->max_n;
    conv::TileJob job{.form = plan_.form,
                      .stride = plan_.is_direct() ? count_ * width : point_stride,
                      .channels = plan_.channels_in(panel),
                      .bias = plan_.bias + channel,
                      .nonlinearity = args.nonlinearity};
    for (int64_t t = 0; t < count_; ++t) {
      const Corner& corner = corners_[t];
      job.from = sums + t * width;
      job.rows = std::min<int64_t>(args.out.shape[1] - corner.top, conv::kTileSide);
      job.columns = std::min<int64_t>(args.out.shape[2] - corner.left, conv::kTileSide);
      job.out = window_of(args.out, corner, channel);
      if (args.residual) job.residual = window_of(args.residual, corner, channel);
      plan_.kernels->tile(args.out.dtype, job);
    }
  }

 private:
  struct Corner {
    int64_t image;
    int64_t top;
    int64_t left;
  };

  static conv::Window window_of(const Tensor& tensor, const Corner& at, int64_t channel) {
    const Dims& strides = tensor.strides;
    const int64_t offset =
        at.image * strides[0] + at.top * strides[1] + at.left * strides[2] + channel * strides[3];
    return {static_cast<std::byte*>(tensor.data) + offset * size_of(tensor.dtype), strides[1],
            strides[2], strides[3]};
  }

  // In words.
  int64_t part_stride() const {
    return plan_.is_direct() ? conv::kPatchSide * point_stride_ : point_stride_;
  }
  int64_t tile_stride() const {
    return plan_.is_direct() ? conv::kPatchSide * plan_.words_in(0) : pitch_;
  }
  float* patches_of(int64_t slice, int64_t part) const {
    const int64_t slice_stride =
        plan_.packed != nullptr ? kSliceDepth : conv::kPoints * point_stride_;
    return patches_ + slice * slice_stride + part * part_stride();
  }

  void find_pixels(const Corner& tile, conv::PatchJob& job) const {
    const Tensor& x = plan_.args.x;
    const int64_t top = tile.top - plan_.args.padding;
    const int64_t left = tile.left - plan_.args.padding;
    job.pixels.fill(reinterpret_cast<const std::byte*>(plan_.zeros));
    for (int64_t y = std::max<int64_t>(top, 0); y < std::min(top + conv::kPatchSide, x.shape[1]);
         ++y) {
      for (int64_t column = std::max<int64_t>(left, 0);
           column < std::min(left + conv::kPatchSide, x.shape[2]); ++column) {
        const int64_t place = (y - top) * conv::kPatchSide + column - left;
        const std::byte* const pixel = window_of(x, {tile.image, y, column}, 0).first;
        job.pixels[place] = is_dense_ ? pixel : gather(pixel, place);
      }
    }
  }

  const std::byte* gather(const std::byte* pixel, int64_t place) const {
    return visit_float(plan_.args.x.dtype, [&]<class T>(T) {
      T* const copy = reinterpret_cast<T*>(gathered_) + place * plan_.inputs;
      for (int64_t c = 0; c < plan_.inputs; ++c)
        copy[c] = reinterpret_cast<const T*>(pixel)[c * plan_.args.x.strides[3]];
      return reinterpret_cast<const std::byte*>(copy);
    });
  }

  // Those of the first slice and part, with pixels of `words`. The last tile is repeated to fill a
  // step.
  void list_rows(int64_t words) {
    const int side = plan_.is_direct() ? conv::kTileSide : 1;
    const int64_t tiles = row_count() / (side * side);
    const int64_t stride = tile_stride();
    for (int pixel = 0; pixel < side * side; ++pixel) {
      const float* const first = patches_of(0, pixel / side) + pixel % side * words;
      for (int64_t t = 0; t < tiles; ++t)
        rows_[pixel * tiles + t] =
            reinterpret_cast<const std::byte*>(first + std::min(t, count_ - 1) * stride);
    }
    listed_words_ = words;
  }

  const Plan& plan_;
  int64_t pitch_;  // from one of Winograd's tiles to the next
  int64_t point_stride_;
  bool is_dense_ = plan_.inputs <= 1 || plan_.args.x.strides[3] == 1;
  float* patches_;
  Corner* corners_;
  const std::byte** rows_;
  std::byte* gathered_;  // the pixels of a patch, if x's channels are strided

  int64_t count_ = 0;
  int64_t listed_words_ = 0;
};

}  // namespace latentops::ops::conv2d_3x3
