// Which form a call takes, whether its weights are worth packing, and where the host is faster. The
// rules read no clock, so the same call gives the same bits every time. Their thresholds were timed
// on Zen 5, with avx2 and with avx512_bf16.
#include "cpu/gemm.h"
#include "latentops/check.h"
#include "ops/conv2d_3x3/op.h"
#include "ops/host_rules.h"

namespace latentops::ops::conv2d_3x3 {
namespace {

double pixels_of(const Args& args) {
  return static_cast<double>(args.x.shape[0] * side_of(args, 1) * side_of(args, 2));
}

}  // namespace

// Only the direct form can multiply in bf16, as its operands need no rounding. A bf16 result has a
// relative error of 1.7e-3 from its own rounding, and we promise 3e-3. Rounding the transformed
// operands too would make that 4e-3 for F(2x2, 3x3), and 2e-2 for F(4x4, 3x3).
//
// The direct form has four times the multiplications. A matrix unit makes up for that. Vector units
// do not, unless there are so few tiles that transforming the weights is most of Winograd's work.
conv::Form choose_form(const Args& args, const cpu::Level& level) {
  if (is_packed(args.weight)) return conv::Form::winograd;
  const bool is_bf16 = args.x.dtype == DType::bf16 && args.weight.dtype == DType::bf16;
  const cpu::gemm::Kernel& kernel = cpu::gemm::choose(level, {.may_round_to_bf16 = is_bf16});
  if (kernel.operand == DType::fp32)
    return tiles_of(args) <= 1 ? conv::Form::direct : conv::Form::winograd;
  return kernel.is_matrix_unit || tiles_of(args) <= 4 ? conv::Form::direct_bf16
                                                      : conv::Form::winograd;
}

// Packing saves about a tenth of the time where there are many tiles, and loses where there are
// few, as four times the bytes are read. That is worth the memory while the packed weights have no
// more values than the call's own images.
bool repays_packing(const Args& args) {
  const auto inputs = static_cast<double>(args.x.shape[3]);
  const auto outputs = static_cast<double>(args.weight.shape[0]);
  return choose_form(args, cpu::active_level()) == conv::Form::winograd &&
         outputs >= cpu::gemm::kMaxPanel &&  // A narrower packed panel may be copied at each use.
         conv::kPoints * inputs * outputs <= pixels_of(args) * (inputs + outputs);
}

std::string why_the_host_is_faster(const Args& args, const Site& /*site*/) {
  constexpr int64_t kLeastChannels = 16;
  constexpr int64_t kLeastTiles = 4;
  if (host_has_matrix_unit_for(args.x)) return kHostHasMatrixUnit;
  if (args.x.shape[3] < kLeastChannels)
    return text("the host is faster below ", kLeastChannels, " input channels");
  if (tiles_of(args) < kLeastTiles)
    return text("the host is as fast below ", kLeastTiles, " tiles of 4 x 4 pixels");
  if (3 * pixels_of(args) < static_cast<double>(tiles_of(args)) * conv::kTilePixels)
    return "the images fill less than a third of their tiles of 4 x 4 pixels";
  return {};
}

}  // namespace latentops::ops::conv2d_3x3
