#include "ops/conv2d_3x3/op.h"

#include "core/builtins.h"
#include "core/elements.h"
#include "core/epilogue.h"
#include "latentops/check.h"
#include "latentops/loops.h"
#include "latentops/numbers.h"
#include "ops/conv2d_3x3/packed.h"

namespace latentops::ops::conv2d_3x3 {
namespace {

constexpr int64_t kMostChannels = 1 << 16;

void check_taps(const Tensor& weight, std::string_view expected) {
  const Dims& shape = weight.shape;
  require(weight.rank() == 4 && shape[2] == 3 && shape[3] == 3, "weight", expected, shape);
  require(shape[0] <= kMostChannels && shape[1] <= kMostChannels, "weight",
          "at most 65536 channels", shape);
}

void check(const Args& args) {
  check_rank("x", args.x, 4, "[B, height, width, Cin]");
  require(args.padding == 0 || args.padding == 1, "padding", "0 or 1", args.padding);
  require(side_of(args, 1) >= 0 && side_of(args, 2) >= 0, "x",
          "a height and a width of at least 2, without padding", args.x.shape);
  const Tensor& weight = args.weight;
  const bool looks_packed =
      is_packed(weight) && weight.shape[1] > 0 && weight.shape[2] == conv::kPoints;
  if (!looks_packed) check_taps(weight, "shape [Cout, Cin, 3, 3], or packed weights");
  looks_packed ? check_type("weight", weight, DType::fp32)
               : check_type_or_fp32("weight", weight, args.x.dtype);
  const int64_t inputs = weight.shape[1] - (looks_packed ? 1 : 0);
  if (inputs != args.x.shape[3])
    refuse(ErrorKind::value, "weight",
           text("the ", args.x.shape[3], " input channels on x's last axis"), text(inputs));
  check_residual(args.residual, args.x.dtype,
                 {args.x.shape[0], side_of(args, 1), side_of(args, 2), weight.shape[0]});
  if (!args.bias) return;
  check_type_or_fp32("bias", args.bias, args.x.dtype);
  check_shape("bias", args.bias, {weight.shape[0]});
}

// The multiply-adds that the call's form does.
Cost cost(const Args& args) {
  using namespace cpu::conv;
  const bool is_winograd = choose_form(args, cpu::active_level()) == Form::winograd;
  const int64_t for_a_tile = is_winograd ? kPoints : int64_t{kTaps} * kTilePixels;
  return {.operations = 2 * static_cast<double>(tiles_of(args)) *
                        static_cast<double>(for_a_tile * args.x.shape[3] * args.weight.shape[0])};
}

}  // namespace

int64_t tiles_of(const Args& args) {
  return args.x.shape[0] * ceil_div(side_of(args, 1), conv::kTileSide) *
         ceil_div(side_of(args, 2), conv::kTileSide);
}

// The direct form.
void reference(const Args& args) {
  require(!is_packed(args.weight), "weight", "shape [Cout, Cin, 3, 3], for the reference",
          "packed weights");
  const Dims& in = args.x.shape;
  const Dims& out = args.out.shape;
  for (int64_t position = 0; position < args.out.elements(); ++position) {
    const int64_t channel = position % out[3];
    const int64_t pixel = position / out[3];
    double sum = args.bias ? read_value(args.bias, channel) : 0;
    for (int tap = 0; tap < 9; ++tap) {
      const int64_t y = pixel / out[2] % out[1] + tap / 3 - args.padding;
      const int64_t x = pixel % out[2] + tap % 3 - args.padding;
      const int64_t first = ((pixel / out[2] / out[1] * in[1] + y) * in[2] + x) * in[3];
      for (int64_t c = 0; y >= 0 && y < in[1] && x >= 0 && x < in[2] && c < in[3]; ++c)
        sum += read_value(args.x, first + c) *
               read_value(args.weight, (channel * in[3] + c) * 9 + tap);
    }
    if (args.residual) sum += read_value(args.residual, position);
    write_value(args.out, position, activated(args.nonlinearity, sum));
  }
}

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("x", args.x, kFloatTypes);
  schema.input("weight", args.weight, kFloatTypes);
  schema.optional_input("bias", args.bias, kFloatTypes);
  schema.option("padding", args.padding);
  declare_epilogue(schema);
  const auto side = [&](int axis) {
    return schema.axis(args.x, axis, [](const Args& given) { return given.padding == 0 ? -2 : 0; });
  };
  schema.output("out", args.out, args.x,
                {schema.axis(args.x, 0), side(1), side(2), schema.axis(args.weight, 0)});
  schema.autocast(Autocast::low, args.x);
  schema.autocast(Autocast::weight, args.weight, args.bias);
  schema.check(check);
  schema.declines(why_the_host_is_faster);
  schema.tile({"tiles", 48, {24, 48, 72, 96, 144}});
  schema.tile({"channels", 128, {32, 64, 128, 256, 512}});
  schema.cost(cost);
  schema.reference(reference);
  schema.kernel(DeviceType::cpu, run_on_cpu, cpu_workspace);
  return schema.finish();
}

Declaration declare_pack() {
  using PackArgs = PackConv2d3x3Args;
  Schema<PackArgs> schema;
  const PackArgs& args = schema.args;
  schema.input("weight", args.weight, kFloatTypes);
  schema.output(
      "out", args.out, DType::fp32,
      {schema.axis(args.weight, 0), schema.axis(args.weight, 1, [](const PackArgs&) { return 1; }),
       schema.computed_from_widths([](const PackArgs&) { return conv::kPoints; })});
  schema.check([](const PackArgs& given) { check_taps(given.weight, "shape [Cout, Cin, 3, 3]"); });
  schema.cost([](const PackArgs& given) { return for_each_value(given.weight, 10); });
  schema.kernel(DeviceType::cpu, [](const PackArgs& given, const Context& context) {
    require(given.out.elements() == 0 || is_dense(given.out), "out", "a dense tensor",
            "one with gaps");
    const PackedWeights packed(given.weight, static_cast<float*>(given.out.data), context);
  });
  return schema.finish();
}

}  // namespace latentops::ops::conv2d_3x3

void latentops::conv2d_3x3(const Conv2d3x3Args& args, const Context& context) {
  run_builtin(args, context);
}
void latentops::pack_conv2d_3x3(const PackConv2d3x3Args& args, const Context& context) {
  run_builtin(args, context);
}
