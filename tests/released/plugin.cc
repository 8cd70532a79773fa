// A plug-in with every kind of argument and hook that crosses the ABI.
#include <latentops/plugin.h>

namespace {

using namespace latentops;

template <class T>
T& at(const Tensor& vector, int64_t i) {
  return static_cast<T*>(vector.data)[i * vector.strides[0]];
}

enum class Sign : int32_t { plus = 1, minus = -1 };
constexpr std::array<Choice, 2> kSigns = {{{"plus", 1}, {"minus", -1}}};

// y = sign * alpha * x + bias
struct ScaleArgs {
  static constexpr std::string_view kName = "released_scale";

  Tensor x{};
  Tensor bias{};
  double alpha = 2;
  Sign sign = Sign::plus;
  Tensor y{};
};

float factor_of(const ScaleArgs& args) {
  return static_cast<float>(args.alpha * static_cast<int>(args.sign));
}

void scale(const ScaleArgs& args, const Context& context) {
  const float factor = factor_of(args);
  const auto times = [=](float x) { return factor * x; };
  const auto times_plus = [=](float x, float bias) { return factor * x + bias; };
  args.bias ? map_elements<float>(context, context.tiles[0], times_plus, args.y, args.x, args.bias)
            : map_elements<float>(context, context.tiles[0], times, args.y, args.x);
}

void scale_backward(const ScaleArgs& args, const ScaleArgs& grad, const Context& context) {
  const auto times = [factor = factor_of(args)](float x) { return factor * x; };
  map_elements<float>(context, context.tiles[0], times, grad.x, grad.y);
}

Declaration declare_scale() {
  Schema<ScaleArgs> schema;
  const ScaleArgs& args = schema.args;
  schema.input("x", args.x, {DType::fp32});
  schema.optional_input("bias", args.bias, {DType::fp32});
  schema.option("alpha", args.alpha);
  schema.option("sign", args.sign, kSigns);
  schema.output("y", args.y, args.x);
  schema.check([](const ScaleArgs& given) {
    if (given.bias) check_shape("bias", given.bias, given.x.shape);
  });
  schema.autocast(Autocast::fp32, args.x, args.bias);
  schema.tile({"grain", 4, {4, 4096}});
  schema.cost([](const ScaleArgs& given) { return for_each_value(given.x, 2); });
  schema.kernel(DeviceType::cpu, scale);
  schema.differentiates(args.x);
  schema.backward_kernel(DeviceType::cpu, scale_backward);
  return schema.finish();
}

// Adds `step` to counts[index]. If asked, it also gives every count twice over.
struct CountArgs {
  static constexpr std::string_view kName = "released_count";

  Tensor counts{};
  Tensor index{};
  int64_t step = 1;
  bool with_copies = false;
  Tensor copies{};
};

constexpr size_t kWorkspaceBytes = 100;

void count(const CountArgs& args, const Context& context) {
  require(context.workspace.size() >= kWorkspaceBytes, "workspace", "what was asked for", "less");
  std::ranges::fill(context.workspace, std::byte{0});
  for (int64_t i = 0; i < args.index.shape[0]; ++i)
    at<int64_t>(args.counts, at<int32_t>(args.index, i)) += args.step;
  for (int64_t i = 0; args.with_copies && i < args.copies.shape[0]; ++i)
    at<int64_t>(args.copies, i) = at<int64_t>(args.counts, i / 2);
}

Declaration declare_count() {
  Schema<CountArgs> schema;
  const CountArgs& args = schema.args;
  schema.updated("counts", args.counts, {DType::int64});
  schema.input("index", args.index, {DType::int32});
  schema.option("step", args.step);
  schema.option("with_copies", args.with_copies);
  const auto twice = [](const CountArgs& given) { return 2 * given.counts.shape[0]; };
  schema.output("copies", args.copies, DType::int64, {schema.computed(twice)}, &args.with_copies);
  schema.check([](const CountArgs& given) {
    check_rank("counts", given.counts, 1, "[N]");
    check_rank("index", given.index, 1, "[T]");
  });
  schema.check_indices([](const CountArgs& given) {
    for (int64_t i = 0; i < given.index.shape[0]; ++i) {
      if (const int32_t at_i = at<int32_t>(given.index, i);
          at_i < 0 || at_i >= given.counts.shape[0])
        refuse(ErrorKind::index, "index", "a position in counts", "another");
    }
  });
  schema.kernel(DeviceType::cpu, count,
                [](const CountArgs&, const Context&) { return kWorkspaceBytes; });
  return schema.finish();
}

}  // namespace

LATENTOPS_PLUGIN("released", declare_scale, declare_count)
