// A worker transforms a block of tiles, and then for each block of output channels takes the 36
// products and transforms them back. So its memory does not grow with the image.
#include "core/interrupt.h"
#include "cpu/parallel.h"
#include "ops/conv2d_3x3/op.h"
#include "ops/conv2d_3x3/packed.h"
#include "rows/cpu/float_rows.h"

namespace latentops::ops::conv2d_3x3 {
namespace {

using namespace cpu;

// Fewer multiplications are done sooner than another thread could be woken for them.
constexpr double kCostPerWorker = 2e6;

// Tiles are multiplied in steps of this, which is the fp32 matrix kernel's `mr`. It is fastest on
// multiples of its tallest micro-kernel.
constexpr int kTileStep = 4;
constexpr int kBestTileStep = 12;

// A pitch of an odd number of cache lines spreads rows over all of a cache's sets.
int64_t spread(int64_t floats) { return (ceil_div(floats, gemm::kMaxLanes) | 1) * gemm::kMaxLanes; }

struct Plan {
  Plan(const Args& given, const Context& context, Arena& arena)
      : args(given),
        inputs(given.x.shape[3]),
        outputs(given.weight.shape[0]),
        across(ceil_div(side_of(given, 2), kTileSide)),
        down(ceil_div(side_of(given, 1), kTileSide)),
        tiles(given.x.shape[0] * down * across),
        block(std::min(context.tiles[0], round_up(tiles, kTileStep))),
        channels(std::min(context.tiles[1], round_up(outputs, gemm::kMaxPanel))),
        bias(arena.take<float>(padded_width(outputs))),
        zeros(arena.take<float>(inputs)),
        transformed(
            arena.take<float>(is_packed(given.weight) ? 0 : outputs * (inputs + 1) * kPoints)) {
    const double cost =
        static_cast<double>(tiles) * static_cast<double>((inputs + 16) * (outputs + 16) * kPoints);
    const auto workers =
        static_cast<int64_t>(std::clamp<double>(cost / kCostPerWorker, 1, context.threads));
    // Each worker that shares the tiles reads all the weights, so few tiles are shared by channels.
    by_tiles = std::clamp<int64_t>(tiles / block, 1, workers);
    by_channels = std::min(workers / by_tiles, ceil_div(outputs, gemm::kMaxPanel));
    if (by_tiles * by_channels < workers && by_channels == ceil_div(outputs, gemm::kMaxPanel))
      by_tiles = std::min(workers / by_channels, ceil_div(tiles, kTileStep));
  }

  int workers() const { return static_cast<int>(by_tiles * by_channels); }

  const Args& args;
  int64_t inputs;
  int64_t outputs;
  int64_t across;
  int64_t down;
  int64_t tiles;
  int64_t block;     // of tiles
  int64_t channels;  // in a block
  float* bias;
  float* zeros;        // a pixel outside the image
  float* transformed;  // the weights, unless they come packed
  int64_t by_tiles;
  int64_t by_channels;
  InterruptCheck check_interrupt;
};

class Worker {
 public:
  Worker(const Plan& plan, Arena& arena)
      : plan_(plan),
        pitch_(spread(plan.inputs)),
        patch_stride_(spread(plan.block * pitch_)),
        product_stride_(spread(plan.block * plan.channels)),
        patches_(arena.take<float>(kPoints * patch_stride_)),
        products_(arena.take<float>(kPoints * product_stride_)),
        rows_(arena.take<const std::byte*>(plan.block)),
        widened_(arena.take<float>(plan.inputs * gemm::kMaxPanel)),
        gathered_(arena.take<float>(is_dense_ ? 0 : kPoints * plan.inputs)),
        ahead_(arena) {}

  void run(const PackedWeights& weights, int64_t number) {
    weights_ = &weights;
    kernel_ = &weights.kernel();
    if (kTileStep % kernel_->mr != 0 || kernel_->enter != nullptr) no_kernel_for("the convolution");
    const auto share = [](int64_t items, int64_t part, int64_t parts) {
      return items * part / parts;
    };
    const int64_t tile_part = number / plan_.by_channels;
    const int64_t channel_part = number % plan_.by_channels;
    const int64_t first_panel = share(weights.panels(), channel_part, plan_.by_channels);
    const int64_t end_panel = share(weights.panels(), channel_part + 1, plan_.by_channels);
    const int64_t end = share(plan_.tiles, tile_part + 1, plan_.by_tiles);
    for (first_ = share(plan_.tiles, tile_part, plan_.by_tiles); first_ < end; first_ += count_) {
      count_ = std::min(end - first_, even_share(end - first_, plan_.block, kBestTileStep));
      transform_patches();
      for (int64_t panel = first_panel, panels = 0; panel < end_panel; panel += panels) {
        plan_.check_interrupt();
        panels = even_share(end_panel - panel, plan_.channels / kernel_->max_n, 1);
        multiply(panel, panels, panel + panels < end_panel ? panel + panels : first_panel);
        transform_products(panel, panels);
      }
    }
  }

 private:
  // The size of the next block, such that none of those that are left is small.
  static int64_t even_share(int64_t left, int64_t most, int64_t step) {
    return std::min(most, round_up(ceil_div(left, ceil_div(left, most)), step));
  }

  // The pixels of a square that starts `margin` before a tile. Those outside the tensor are null.
  template <int kSide>
  auto pixels_of(const Tensor& tensor, int64_t tile, int64_t margin) const {
    const int64_t top = tile / plan_.across % plan_.down * kTileSide - margin;
    const int64_t left = tile % plan_.across * kTileSide - margin;
    const int64_t image = tile / plan_.across / plan_.down * tensor.strides[0];
    std::array<std::byte*, size_t{kSide} * kSide> pixels{};
    for (int64_t y = std::max<int64_t>(top, 0); y < std::min(top + kSide, tensor.shape[1]); ++y) {
      for (int64_t x = std::max<int64_t>(left, 0); x < std::min(left + kSide, tensor.shape[2]);
           ++x) {
        pixels[(y - top) * kSide + x - left] =
            static_cast<std::byte*>(tensor.data) +
            (image + y * tensor.strides[1] + x * tensor.strides[2]) * size_of(tensor.dtype);
      }
    }
    return pixels;
  }

  void transform_patches() {
    const Tensor& x = plan_.args.x;
    const TransformPatch kernel =
        kernels_for<WinogradKernels>(weights_->isa()).patch(is_dense_ ? x.dtype : DType::fp32);
    for (int64_t t = 0; t < count_ && plan_.inputs > 0; ++t) {
      PatchJob job{.channels = plan_.inputs, .to = patches_ + t * pitch_, .stride = patch_stride_};
      const auto pixels = pixels_of<kPatchSide>(x, first_ + t, plan_.args.padding);
      for (int i = 0; i < kPoints; ++i) {
        job.pixels[i] =
            pixels[i] != nullptr ? pixels[i] : reinterpret_cast<const std::byte*>(plan_.zeros);
        if (is_dense_ || pixels[i] == nullptr) continue;
        read_floats(x, pixels[i], gathered_ + i * plan_.inputs);
        job.pixels[i] = reinterpret_cast<const std::byte*>(gathered_ + i * plan_.inputs);
      }
      kernel(job);
    }
  }

  // The micro-kernel needs whole vectors, which the last panel may lack.
  const float* panel_at(int64_t panel, int64_t point) const {
    const int64_t channels = weights_->channels_in(panel);
    const int width = kernel_->max_n;
    float* const stored = weights_->at(panel, point);
    if (channels == width) return stored;
    std::fill_n(widened_, plan_.inputs * width, 0);
    for (int64_t c = 0; c < plan_.inputs; ++c)
      std::copy_n(stored + c * channels, channels, widened_ + c * width);
    return widened_;
  }

  // While one product is taken, the next one's weights arrive, and a share of the next point's
  // tiles.
  void multiply(int64_t first_panel, int64_t panels, int64_t next_block) {
    const int width = kernel_->max_n;
    const auto rows = static_cast<int>(round_up(count_, kTileStep));
    for (int64_t point = 0; point < kPoints; ++point) {
      for (int r = 0; r < rows; ++r)
        rows_[r] = reinterpret_cast<const std::byte*>(
            r < count_ ? patches_ + point * patch_stride_ + r * pitch_ : plan_.zeros);
      const int64_t next_point = (point + 1) % kPoints;
      for (int64_t p = 0; p < panels; ++p) {
        const int64_t next = p + 1 < panels   ? first_panel + p + 1
                             : next_point > 0 ? first_panel
                                              : next_block;
        ahead_.clear();
        ahead_.add(weights_->at(next, p + 1 < panels ? point : next_point),
                   plan_.inputs * weights_->channels_in(next) * gemm::kWordBytes);
        const int64_t share = count_ * pitch_ / panels;
        ahead_.add(patches_ + next_point * patch_stride_ + p * share, share * gemm::kWordBytes);
        const gemm::Panel products{products_ + point * product_stride_ + p * plan_.block * width,
                                   width};
        if (plan_.inputs == 0) std::fill_n(products.data, rows * width, 0);
        kernel_->gemm_nt({.a = {rows_},
                          .b = panel_at(first_panel + p, point),
                          .c = products,
                          .m = rows,
                          .n = {0, width},
                          .k = plan_.inputs},
                         ahead_);
      }
    }
  }

  void transform_products(int64_t first_panel, int64_t panels) const {
    const Tensor& out = plan_.args.out;
    const TransformTile kernel = kernels_for<WinogradKernels>(weights_->isa()).tile(out.dtype);
    const int64_t width = kernel_->max_n;
    for (int64_t t = 0; t < count_; ++t) {
      TileJob job{.stride = product_stride_,
                  .pixels = pixels_of<kTileSide>(out, first_ + t, 0),
                  .nonlinearity = plan_.args.nonlinearity};
      if (const Tensor& residual = plan_.args.residual) {
        job.residuals = pixels_of<kTileSide>(residual, first_ + t, 0);
        job.residual_stride = residual.strides[3];
      }
      for (int64_t p = 0; p < panels; ++p) {
        job.from = products_ + (p * plan_.block + t) * width;
        job.first = (first_panel + p) * width;
        job.bias = plan_.bias + job.first;
        job.channels = weights_->channels_in(first_panel + p);
        kernel(job);
      }
    }
  }

  const Plan& plan_;
  int64_t pitch_;
  int64_t patch_stride_;
  int64_t product_stride_;
  bool is_dense_ = plan_.inputs <= 1 || plan_.args.x.strides[3] == 1;
  float* patches_;   // [36, tiles, Cin]
  float* products_;  // [36, panels, tiles, a panel]
  const std::byte** rows_;
  float* widened_;
  float* gathered_;
  PrefetchList ahead_;

  const PackedWeights* weights_ = nullptr;
  const gemm::Kernel* kernel_ = nullptr;
  int64_t first_ = 0;  // the block of tiles
  int64_t count_ = 0;
};

bool is_empty(const Args& args) {
  return args.x.shape[0] == 0 || args.weight.shape[0] == 0 || side_of(args, 1) == 0 ||
         side_of(args, 2) == 0;
}

}  // namespace

size_t cpu_workspace(const Args& args, const Context& context) {
  if (is_empty(args)) return 0;
  Arena arena;
  const Plan plan(args, context, arena);
  return arena.size() + plan.workers() * bytes_of<Worker>(plan);
}

void run_on_cpu(const Args& args, const Context& context) {
  if (is_empty(args)) return;
  Arena arena(context.workspace);
  const Plan plan(args, context, arena);
  const PackedWeights weights = is_packed(args.weight)
                                    ? PackedWeights(args.weight)
                                    : PackedWeights(args.weight, plan.transformed, context);
  fill_padded(args.bias, 0, plan.outputs, plan.bias);
  std::fill_n(plan.zeros, plan.inputs, 0);
  parallel_with<Worker>(
      plan, arena, context, plan.workers(), plan.workers(),
      [&](Worker& worker, int64_t number, int64_t) { worker.run(weights, number); });
}

}  // namespace latentops::ops::conv2d_3x3
