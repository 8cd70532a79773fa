#include "ops/pack_weight/op.h"

#include <algorithm>
#include <vector>

#include "core/builtins.h"
#include "weights/cpu/pack.h"
#include "weights/reference.h"

namespace latentops::ops::pack_weight {
namespace {

using weights::Format;
using weights::format_of;
using weights::Source;

std::vector<Choice> formats_where(bool (Format::*is_made)() const) {
  std::vector<Choice> choices;
  for (const Choice& choice : std::span(weights::kFormatChoices).first(weights::kFormats.size())) {
    if ((weights::kFormats.at(choice.value).*is_made)()) choices.push_back(choice);
  }
  return choices;
}

// With an axis of experts.
Tensor as_matrices(std::string_view name, Tensor tensor) {
  require(tensor.rank() == 2 || tensor.rank() == 3, name, "2 axes, or 3 with experts first",
          tensor.shape);
  if (tensor.rank() == 3) return tensor;
  tensor.shape = {1, tensor.shape[0], tensor.shape[1]};
  tensor.strides = {0, tensor.strides[0], tensor.strides[1]};
  return tensor;
}

// What each operator's arguments come to. Making one checks them.
struct Packing {
  Packing(std::string_view name, const Source& given, WeightFormat format, int64_t width)
      : source(given),
        columns(width),
        shape(weights::packed_shape(name, format_of(format), given.values.shape[0],
                                    given.values.shape[1], width)) {}

  Source source;
  int64_t columns;
  Dims shape;
};

Packing packing_of(const PackWeightArgs& args) {
  const Tensor values = as_matrices("weight", args.weight);
  return {"weight", {Source::Kind::floats, values}, args.format, values.shape[2]};
}

Packing packing_of(const PackBlocksArgs& args) {
  const Format& format = format_of(args.format);
  const Tensor blocks = as_matrices("blocks", args.blocks);
  if (format.gguf_bytes == 0 || blocks.shape[2] % format.gguf_bytes != 0) {
    refuse(ErrorKind::value, "blocks",
           text("rows of whole ", format.name, " blocks, of ", format.gguf_bytes, " bytes each"),
           text("rows of ", blocks.shape[2], " bytes"));
  }
  return {"blocks",
          {Source::Kind::gguf, blocks},
          args.format,
          blocks.shape[2] / format.gguf_bytes * format.column_step()};
}

void check_scaled_types(const PackScaledArgs& args) {
  using weights::Scales;
  const Scales scales = format_of(args.format).scales;
  if (scales == Scales::fp8_header) {
    check_type("values", args.values, DType::fp8_e4m3fn);
    if (!is_floating(args.scales.dtype))
      refuse(ErrorKind::type, "scales", "fp32, fp16 or bf16", text(args.scales.dtype));
  } else if (scales == Scales::e8m0) {
    if (args.values.dtype != DType::int8) check_type("values", args.values, DType::uint8);
    check_type("scales", args.scales, DType::uint8);
  } else {
    check_type("values", args.values, DType::int32);
    check_type("scales", args.scales,
               scales == Scales::bf16   ? DType::bf16
               : scales == Scales::fp16 ? DType::fp16
                                        : DType::fp32);
  }
}

Packing packing_of(const PackScaledArgs& args) {
  check_scaled_types(args);
  const Tensor values = as_matrices("values", args.values);
  const bool is_fp8 = args.format == WeightFormat::fp8_block;
  const int64_t columns = values.shape[2] * (is_fp8 ? 1 : 2 * size_of(values.dtype));
  Packing packing("values", {Source::Kind::scaled, values}, args.format, columns);
  Dims scales = args.values.shape;
  scales[-1] = is_fp8 ? ceil_div(columns, 128) : columns / weights::kBlockColumns;
  if (is_fp8) scales[-2] = ceil_div(scales[-2], 128);
  check_shape("scales", args.scales, scales);
  packing.source.scales = as_matrices("scales", args.scales);
  return packing;
}

template <class Args>
Declaration with_packing(Schema<Args>& schema, bool (Format::*is_made)() const) {
  schema.option("format", schema.args.format, formats_where(is_made));
  const auto axis = [&](int number) {
    return schema.computed([number](const Args& args) { return packing_of(args).shape[number]; });
  };
  schema.output("out", schema.args.out, DType::uint8, {axis(0), axis(1), axis(2)});
  schema.check([](const Args& args) { packing_of(args); });
  schema.kernel(DeviceType::cpu, [](const Args& args, const Context& context) {
    const Packing packing = packing_of(args);
    weights::pack(packing.source,
                  {args.out, args.format, packing.source.values.shape[1], packing.columns},
                  context);
  });
  return schema.finish();
}

}  // namespace

Declaration declare() {
  Schema<PackWeightArgs> schema;
  schema.input("weight", schema.args.weight, kFloatTypes);
  return with_packing(schema, &Format::is_made_from_floats);
}

Declaration declare_from_blocks() {
  Schema<PackBlocksArgs> schema;
  schema.input("blocks", schema.args.blocks, {DType::uint8});
  return with_packing(schema, &Format::is_made_from_blocks);
}

Declaration declare_from_scaled() {
  Schema<PackScaledArgs> schema;
  schema.input("values", schema.args.values,
               {DType::int32, DType::uint8, DType::int8, DType::fp8_e4m3fn});
  schema.input("scales", schema.args.scales, {DType::fp16, DType::bf16, DType::fp32, DType::uint8});
  return with_packing(schema, &Format::is_made_from_scaled);
}

Declaration declare_unpack() {
  using Args = UnpackWeightArgs;
  Schema<Args> schema;
  weights::declare_weight(schema, "weight", schema.args.weight);
  schema.output(
      "out", schema.args.out, DType::fp32,
      {schema.axis(schema.args.weight.data, 0),
       schema.computed_from_widths([](const Args& args) { return args.weight.rows; }),
       schema.computed_from_widths([](const Args& args) { return args.weight.columns; })});
  schema.check([](const Args& args) {
    require(args.weight.format != WeightFormat::plain, "weight_format", "a packed one", "plain");
    weights::check_weight("weight", args.weight);
  });
  schema.reference([](const Args& args) {
    const weights::Matrices matrices(args.weight);
    for (int64_t i = 0; i < args.out.elements(); ++i) {
      const int64_t row = i / matrices.columns;
      write_value(args.out, i,
                  weights::value_at(matrices, row / matrices.rows, row % matrices.rows,
                                    i % matrices.columns));
    }
  });
  schema.kernel(DeviceType::cpu, [](const Args& args, const Context& context) {
    weights::unpack(args.weight, args.out, context);
  });
  return schema.finish();
}

}  // namespace latentops::ops::pack_weight

void latentops::pack_weight(const PackWeightArgs& args, const Context& context) {
  run_builtin(args, context);
}
void latentops::pack_blocks(const PackBlocksArgs& args, const Context& context) {
  run_builtin(args, context);
}
void latentops::pack_scaled(const PackScaledArgs& args, const Context& context) {
  run_builtin(args, context);
}
void latentops::unpack_weight(const UnpackWeightArgs& args, const Context& context) {
  run_builtin(args, context);
}
