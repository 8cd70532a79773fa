#include "ops/conv2d_3x3/packed.h"

#include <algorithm>
#include <array>

#include "cpu/parallel.h"
#include "latentops/check.h"
#include "latentops/numbers.h"

namespace latentops::ops::conv2d_3x3 {
namespace {

using namespace cpu;
using conv::kPoints;

// The label is a mark that changes with the layout, the two counts of channels, and the instruction
// set.
constexpr float kMark = 0x1.4c4f02p-30F;
std::array<float, 4> label_for(int64_t outputs, int64_t inputs, Isa isa) {
  return {kMark, static_cast<float>(outputs), static_cast<float>(inputs), static_cast<float>(isa)};
}

// Then comes the width of a panel, in which `portable` differs between x86-64 and aarch64. Release
// 0.1.0 left it 0.
constexpr int kPanelWidthAt = 4;

}  // namespace

PackedWeights::PackedWeights(const Tensor& weight, float* to, const Context& context)
    : data_(to), outputs_(weight.shape[0]), inputs_(weight.shape[1]), level_(active_level()) {
  if (outputs_ == 0) return;
  const int64_t panels = ceil_div(outputs_, width_);
  const int workers = workers_for(panels, width_ * inputs_ * kPoints * 4, context.threads);
  parallel_for(context, workers, panels, [&](int, int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      const int64_t channels = channels_in(panel);
      kernels_for<conv::Kernels>(level_.isa)
          .taps({.weight = &weight,
                 .first_output = panel * width_,
                 .outputs = channels,
                 .inputs = inputs_,
                 .to = at(panel, 0),
                 .width = channels,
                 .stride = inputs_ * channels});
    }
  });
  std::fill_n(label(), outputs_ * kPoints, 0);
  std::ranges::copy(label_for(outputs_, inputs_, level_.isa), label());
  label()[kPanelWidthAt] = static_cast<float>(width_);
}

PackedWeights::PackedWeights(const Tensor& packed, const Level& level)
    : data_(static_cast<float*>(packed.data)),
      outputs_(packed.shape[0]),
      inputs_(packed.shape[1] - 1),
      level_(level) {
  if (outputs_ == 0) return;
  const auto expected = label_for(outputs_, inputs_, level_.isa);
  require(is_dense(packed) && std::equal(expected.begin(), expected.end() - 1, label()), "weight",
          "a whole result of pack_conv2d_3x3", "a part of one, or other values");
  const float width = label()[kPanelWidthAt];
  // An extension packs as the set that it extends does.
  const auto is_packed_by = [&](Isa other) {
    return label()[3] == static_cast<float>(other) && base_of(other) == base_of(level_.isa);
  };
  if (std::ranges::none_of(std::array{base_of(level_.isa), Isa::avx512_bf16, Isa::neon_bf16},
                           is_packed_by) ||
      (width != 0 && width != static_cast<float>(width_))) {
    refuse(ErrorKind::value, "weight",
           text("weights packed for the instruction set ", latentops::isa()),
           "another's; pack them again");
  }
}

}  // namespace latentops::ops::conv2d_3x3
