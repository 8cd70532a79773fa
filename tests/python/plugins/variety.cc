// Operators with all that a declaration can say, and with faults that latentops.testing must find.
#include <latentops/plugin.h>

#include <limits>

namespace {

using namespace latentops;

#ifndef FACTOR
#define FACTOR 1
#endif

enum class Fault : int32_t {
  none,
  tail,
  strides,
  overrun,
  gradient,
  exception,
  other_strides,
  broadcast
};
constexpr std::array<Choice, 8> kFaults = {{{"none", 0},
                                            {"tail", 1},
                                            {"strides", 2},
                                            {"overrun", 3},
                                            {"gradient", 4},
                                            {"exception", 5},
                                            {"other_strides", 6},
                                            {"broadcast", 7}}};

// twice is x [N, D] + bias, twice over. sums, if asked for, is the sum of each row of x.
struct Args {
  static constexpr std::string_view kName = "stack";

  Tensor x{};
  Tensor bias{};
  double limit = std::numeric_limits<double>::infinity();
  bool with_sums = false;
  Fault fault = Fault::none;
  Tensor twice{};
  Tensor sums{};
};

double& at(const Tensor& tensor, int64_t i, int64_t j = 0) {
  return static_cast<double*>(tensor.data)[i * tensor.strides[0] + j * tensor.strides[1]];
}

void forward(const Args& args, const Context& context) {
  if (args.fault == Fault::exception) throw std::out_of_range("bad \xff luck");
  const int64_t rows = args.x.shape[0];
  const int64_t width = args.x.shape[1];
  Tensor x = args.x;
  if (args.fault == Fault::strides) x.strides = dense_strides(x.shape);
  if (args.fault == Fault::broadcast && x.strides[0] == 0) x.strides[1] = 0;
  Tensor bias = args.bias;
  if (args.fault == Fault::other_strides) bias.strides[0] = std::min<int64_t>(x.strides[1], 2);
  const int64_t end =
      args.fault == Fault::tail ? width / 8 * 8 : width + (args.fault == Fault::overrun ? 1 : 0);
  std::ranges::fill(context.workspace, std::byte{0});
  for (int64_t i = 0; i < rows; ++i) {
    double sum = 0;
    for (int64_t j = 0; j < end; ++j) {
      const double value = j < width ? at(x, i, j) + (bias ? at(bias, j) : 0) : 0;
      at(args.twice, i, j) = at(args.twice, rows + i, j) = FACTOR * std::min(value, args.limit);
      sum += j < width ? at(x, i, j) : 0;
    }
    if (args.with_sums) at(args.sums, i) = sum;
  }
}

void backward(const Args& args, const Args& grad, const Context& /*context*/) {
  const int64_t rows = args.x.shape[0];
  for (int64_t j = 0; j < args.x.shape[1]; ++j) {
    double column = 0;
    for (int64_t i = 0; i < rows; ++i) {
      const bool is_limited = at(args.x, i, j) + (args.bias ? at(args.bias, j) : 0) > args.limit;
      const double both = is_limited ? 0 : at(grad.twice, i, j) + at(grad.twice, rows + i, j);
      if (grad.x) at(grad.x, i, j) = both + (grad.sums ? at(grad.sums, i) : 0);
      column += both;
    }
    if (grad.bias) at(grad.bias, j) = column * (args.fault == Fault::gradient ? 1.001 : 1);
  }
}

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.describe("Return min(x + bias, limit) twice over: \"é\" and %s stay as they are.");
  schema.input("x", args.x, {DType::fp64});
  schema.optional_input("bias", args.bias, {DType::fp64});
  schema.option("limit", args.limit);
  schema.option("with_sums", args.with_sums);
  schema.option("fault", args.fault, kFaults);
  schema.output("twice", args.twice, args.x,
                {schema.computed([](const Args& given) { return 2 * given.x.shape[0]; }),
                 schema.axis(args.x, -1)});
  schema.output("sums", args.sums, args.x, {schema.all_but_last_axis(args.x)}, &args.with_sums);
  schema.check([](const Args& given) {
    check_rank("x", given.x, 2, "[N, D]");
    if (given.bias) check_shape("bias", given.bias, {given.x.shape[1]});
  });
  schema.kernel(DeviceType::cpu, forward, [](const Args&, const Context&) { return size_t{100}; });
  schema.differentiates(args.x, args.bias);
  schema.backward_kernel(DeviceType::cpu, backward);
  return schema.finish();
}

// What a sum of two tensors leaves unchecked. `shared` checks nothing, but uses map_elements.
enum class Lapse : int32_t { shared, everything, rows, types, nothing };
constexpr std::array<Choice, 5> kLapses = {
    {{"shared", 0}, {"everything", 1}, {"rows", 2}, {"types", 3}, {"nothing", 4}}};

struct SumArgs {
  static constexpr std::string_view kName = "sum_of_two";

  Tensor a{};
  Tensor b{};
  Lapse lapse = Lapse::shared;
  Tensor out{};
};

template <class T>
void add(const SumArgs& args, const Context& context) {
  if (args.lapse == Lapse::shared)
    return map_elements<T>(context, 1, [](T a, T b) { return a + b; }, args.out, args.a, args.b);
  const auto value = [](const Tensor& tensor, int64_t i, int64_t j) -> T& {
    return static_cast<T*>(tensor.data)[i * tensor.strides[0] + j * tensor.strides[1]];
  };
  for (int64_t i = 0; i < args.a.shape[0]; ++i) {
    for (int64_t j = 0; j < args.a.shape[1]; ++j)
      value(args.out, i, j) = value(args.a, i, j) + value(args.b, i, j);
  }
}

Declaration declare_sum() {
  Schema<SumArgs> schema;
  const SumArgs& args = schema.args;
  schema.input("a", args.a, {DType::fp32, DType::fp64});
  schema.input("b", args.b, {DType::fp32, DType::fp64});
  schema.option("lapse", args.lapse, kLapses);
  schema.output("out", args.out, args.a);
  schema.check([](const SumArgs& given) {
    check_rank("a", given.a, 2, "[N, D]");
    if (given.lapse <= Lapse::everything) return;
    if (given.lapse != Lapse::types) check_type("b", given.b, given.a.dtype);
    const int64_t rows = (given.lapse == Lapse::rows ? given.b : given.a).shape[0];
    check_shape("b", given.b, {rows, given.a.shape[1]});
  });
  schema.kernel(DeviceType::cpu, [](const SumArgs& given, const Context& context) {
    given.a.dtype == DType::fp32 ? add<float>(given, context) : add<double>(given, context);
  });
  return schema.finish();
}

}  // namespace

LATENTOPS_PLUGIN("variety", declare, declare_sum)
