// A worker prepares the patches of a block of tiles. For each block of output channels it then
// takes the products, and stores the tiles. So its memory does not grow with the image.
//
// Weights that are not packed are prepared as they are needed, a slice of a panel at a time. So
// they are read from memory at their own size, and never exist whole in any other form.
#include <optional>

#include "cpu/parallel.h"
#include "ops/conv2d_3x3/tile_block.h"

namespace latentops::ops::conv2d_3x3 {
namespace {

using namespace cpu;
using conv::kPoints;

class Worker {
 public:
  Worker(const Plan& plan, Arena& arena)
      : plan_(plan),
        tiles_(plan, arena),
        point_stride_(spread(plan.block * plan.channels)),
        sums_(arena.take<float>(kPoints * point_stride_)),
        taps_(arena.take<float>(
            (is_packed(plan.args.weight) ? 1 : kPoints) *
            spread(round_up(plan.inputs_in(0), gemm::kMaxLanes) * gemm::kMaxPanel))),
        ahead_(arena) {}

  void run(int64_t number) {
    setup_.use(*plan_.gemm);
    if (plan_.inputs == 0) std::fill_n(sums_, kPoints * point_stride_, 0);
    const auto share = [](int64_t items, int64_t part, int64_t parts) {
      return items * part / parts;
    };
    const int64_t tile_part = number / plan_.by_channels;
    const int64_t channel_part = number % plan_.by_channels;
    const int64_t panels = ceil_div(plan_.outputs, plan_.gemm->max_n);
    const int64_t end = share(plan_.tiles, tile_part + 1, plan_.by_tiles);
    for (int64_t first = share(plan_.tiles, tile_part, plan_.by_tiles), count = 0; first < end;
         first += count) {
      count = std::min(end - first, even_share(end - first, plan_.block, kBestTileStep));
      tiles_.load(first, count);
      convolve_block(share(panels, channel_part, plan_.by_channels),
                     share(panels, channel_part + 1, plan_.by_channels));
    }
  }

 private:
  // The size of the next block, such that none of those that are left is small.
  static int64_t even_share(int64_t left, int64_t most, int64_t step) {
    return std::min(most, round_up(ceil_div(left, ceil_div(left, most)), step));
  }

  void convolve_block(int64_t first_panel, int64_t end_panel) {
    const int64_t most = plan_.channels / plan_.gemm->max_n;
    for (int64_t panel = first_panel, panels = 0; panel < end_panel; panel += panels) {
      if (plan_.check_interrupt()) setup_.renew();
      panels = even_share(end_panel - panel, most, 1);
      const int64_t next = panel + panels < end_panel ? panel + panels : first_panel;
      plan_.packed != nullptr ? multiply_packed(panel, panels, next)
                              : multiply_unpacked(panel, panels, next);
      for (int64_t p = 0; p < panels; ++p) tiles_.store(sums_of(p), point_stride_, panel + p);
    }
  }

  // A panel's sums for the first point.
  float* sums_of(int64_t panel_in_block) const {
    const int64_t rows = plan_.block * (plan_.is_direct() ? conv::kTilePixels : 1);
    return sums_ + panel_in_block * rows * plan_.gemm->max_n;
  }

  void multiply(gemm::Rows a, const float* b, gemm::Panel c, int64_t k, bool adds) {
    plan_.gemm->gemm_nt({a, b, c, tiles_.row_count(), {0, c.width}, k, adds}, ahead_);
  }

  // The micro-kernel needs whole vectors, which the last panel may lack.
  const float* packed_slice(int64_t panel, int64_t point, int64_t slice) const {
    const int64_t channels = plan_.channels_in(panel);
    const int width = plan_.width_of(panel);
    const float* const stored = plan_.packed->at(panel, point) + slice * kSliceDepth * channels;
    if (channels == width) return stored;
    std::fill_n(taps_, plan_.inputs_in(slice) * width, 0);
    for (int64_t c = 0; c < plan_.inputs_in(slice); ++c)
      std::copy_n(stored + c * channels, channels, taps_ + c * width);
    return taps_;
  }

  // While one panel is multiplied, the next one's weights arrive, and a share of the next point's
  // patches.
  void multiply_packed(int64_t first_panel, int64_t panels, int64_t next_block) {
    for (int64_t point = 0; point < kPoints; ++point) {
      const int64_t next_point = (point + 1) % kPoints;
      for (int64_t p = 0; p < panels; ++p) {
        const int64_t next = p + 1 < panels   ? first_panel + p + 1
                             : next_point > 0 ? first_panel
                                              : next_block;
        ahead_.clear();
        ahead_.add(plan_.packed->at(next, p + 1 < panels ? point : next_point),
                   plan_.inputs * plan_.channels_in(next) * gemm::kWordBytes);
        tiles_.ask_for(0, next_point, ahead_, p, panels);
        for (int64_t slice = 0; slice < plan_.slices(); ++slice) {
          multiply(tiles_.rows(slice, point), packed_slice(first_panel + p, point, slice),
                   {sums_of(p) + point * point_stride_, plan_.width_of(first_panel + p)},
                   plan_.inputs_in(slice), slice > 0);
        }
      }
    }
  }

  // Lists some of a slice's weights. In both of torch's layouts an output channel has nine runs of
  // them. Four channels' runs arrive side by side, so a panel has at most 72 such groups.
  static constexpr int64_t kGroups = int64_t{gemm::kMaxPanel} / 4 * conv::kTaps;
  void ask_for_taps(int64_t panel, int64_t slice, int64_t first_group, int64_t groups) {
    const Tensor& weight = plan_.args.weight;
    const int64_t pitch = byte_stride(weight, 0);
    const int64_t bytes = plan_.inputs_in(slice) * size_of(weight.dtype);
    const int64_t step = weight.strides[1] == 1 ? byte_stride(weight, 3) : bytes;
    const uintptr_t first = reinterpret_cast<uintptr_t>(weight.data) +
                            panel * plan_.gemm->max_n * pitch +
                            slice * kSliceDepth * byte_stride(weight, 1);
    for (int64_t group = first_group; group < first_group + groups; ++group) {
      const int64_t channel = group / conv::kTaps * 4;
      if (channel >= plan_.channels_in(panel)) return;
      ahead_.add(
          reinterpret_cast<const void*>(first + channel * pitch + group % conv::kTaps * step),
          bytes, 2 * pitch, pitch);
    }
  }

  struct Step {
    int64_t panel;
    int64_t slice;
  };

  // A slice of the patches serves all of the block's panels while it is in the cache.
  void multiply_unpacked(int64_t first_panel, int64_t panels, int64_t next_block) {
    for (int64_t slice = 0; slice < plan_.slices(); ++slice) {
      for (int64_t p = 0; p < panels; ++p) {
        const Step next = p + 1 < panels               ? Step{first_panel + p + 1, slice}
                          : slice + 1 < plan_.slices() ? Step{first_panel, slice + 1}
                                                       : Step{next_block, 0};
        multiply_slice({first_panel + p, slice}, next, sums_of(p));
      }
    }
  }

  // While one product is taken, a share of the next step's weights arrives, and the next product's
  // patches.
  void multiply_slice(Step step, Step next, float* sums) {
    const auto [panel, slice] = step;
    const int width = plan_.width_of(panel);
    const int parts = plan_.is_direct() ? 3 : kPoints;
    const int64_t groups = kGroups / parts;
    const int64_t depth = plan_.depth_of(slice);
    const int64_t stride =
        plan_.is_direct() ? plan_.words_in(slice) * width : spread(depth * width);
    plan_.kernels->taps({.form = plan_.form,
                         .weight = &plan_.args.weight,
                         .first_output = panel * plan_.gemm->max_n,
                         .outputs = plan_.channels_in(panel),
                         .first_input = slice * kSliceDepth,
                         .inputs = depth,
                         .to = taps_,
                         .width = width,
                         .stride = stride});
    for (int64_t part = 0; part < parts; ++part) {
      ahead_.clear();
      ask_for_taps(next.panel, next.slice, part * groups, groups);
      const gemm::Rows a = tiles_.rows(slice, part);
      if (plan_.is_direct()) {
        float* const b = taps_ + 3 * part * stride;
        if (plan_.gemm->reorder_b != nullptr) plan_.gemm->reorder_b(b, width, 3 * depth, b);
        multiply(a, b, {sums, width}, 3 * depth, slice + part > 0);
      } else {
        part + 1 < parts ? tiles_.ask_for(slice, part + 1, ahead_)
                         : tiles_.ask_for(next.slice, 0, ahead_);
        multiply(a, taps_ + part * stride, {sums + part * point_stride_, width}, depth, slice > 0);
      }
    }
  }

  const Plan& plan_;
  TileBlock tiles_;
  int64_t point_stride_;
  // [36 points][panels][tiles][a panel], or the direct forms' [panels][16 pixels][tiles][a panel]
  float* sums_;
  float* taps_;  // B, where it is not read in place
  PrefetchList ahead_;
  gemm::ThreadSetup setup_;
};

bool is_empty(const Args& args) { return tiles_of(args) == 0 || args.weight.shape[0] == 0; }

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
  Plan plan(args, context, arena);
  const Level& level = active_level();
  std::optional<PackedWeights> packed;
  if (is_packed(args.weight)) plan.packed = &packed.emplace(args.weight, level);
  plan.form = choose_form(args, level);
  plan.gemm = &gemm::choose(level, {.may_round_to_bf16 = plan.form == conv::Form::direct_bf16});
  if ((plan.is_direct() ? conv::kTilePixels : kTileStep) % plan.gemm->mr != 0)
    no_kernel_for("the convolution");
  plan.kernels = &kernels_for<conv::Kernels>(level.isa);
  fill_padded(args.bias, 0, plan.outputs, plan.bias);
  std::fill_n(plan.zeros, plan.inputs, 0);
  parallel_with<Worker>(plan, arena, context, plan.workers(), plan.workers(),
                        [](Worker& worker, int64_t number, int64_t) { worker.run(number); });
}

}  // namespace latentops::ops::conv2d_3x3
