// Declarations that cross the C boundary, without a file. The Python tests load real ones.
#include "latentops/plugin.h"

#include <thread>

#include "latentops/tiling.h"
#include "plugins/adapt.h"
#include "support.h"

namespace latentops::test {
namespace {

struct Args {
  static constexpr std::string_view kName = "fill";

  Tensor x{};
  int64_t count = 2;
  Tensor y{};
};

using Change = std::function<void(Schema<Args>&, Declaration*)>;

// y is [..., count], and all `value`. `change` sees the schema, and then the declaration.
std::vector<std::string> load(const char* name, float value = 1, bool replace = false,
                              const Change& change = {}) {
  static Declaration next;
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("x", args.x, {DType::fp32});
  schema.option("count", args.count);
  schema.output(
      "y", args.y, args.x,
      {schema.all_but_last_axis(args.x), schema.computed([](const Args& a) { return a.count; })});
  schema.tile({"grain", 1, {1, 2}});
  schema.kernel(DeviceType::cpu, [value](const Args& given, const Context& context) {
    const auto each = [&](float /*old*/) {
      return std::isnan(value) ? throw std::runtime_error("no\nvalue") : value;
    };
    map_elements<float>(context, context.tiles[0], each, given.y, given.y);
  });
  if (change) change(schema, nullptr);
  next = schema.finish();
  next.name = name;
  if (change) change(schema, &next);
  static auto& kept = *new std::vector<std::unique_ptr<Exported>>;
  kept.emplace_back(new Exported("tests", {[] { return next; }}));
  return register_plugin(adapt(&kept.back()->info()), replace);
}

double result_of(const Operator& op, int threads = 1) {
  const Array x(DType::fp32, {3, 5});
  const Array y(DType::fp32, {3, 2});
  const Args args{.x = x, .y = y};
  op.run(&args, {.threads = threads});
  return y.get(5);
}

Change editing(const std::function<void(Declaration&)>& edit) {
  return [edit](Schema<Args>&, Declaration* op) {
    if (op != nullptr) edit(*op);
  };
}

TEST(Plugin, GivesShapesByItsRule) {
  EXPECT_EQ(load("fill"), std::vector<std::string>{"fill"});
  EXPECT_EQ(output_specs(Args{Array(DType::fp32, {4, 3, 5}), 7})[0].shape, (Dims{4, 3, 7}));
  EXPECT_EQ(refusal(ErrorKind::value, [] { output_specs(Args{Array(DType::fp32, {5}), -1}); }),
            "[fill] y: expected sizes that are not negative, got -1");
  EXPECT_EQ(refusal(ErrorKind::value, [] { output_specs(Args{Array(DType::fp32, Dims{})}); }),
            "[fill] x: expected a rank of at least 1, got shape []");
}

TEST(Plugin, MayHaveAnAxisOfAFixedSize) {
  load("fixed", 1, false,
       editing([](auto& op) { op.arguments[2].rule.axes[1] = Schema<Args>::fixed(1); }));
  const Args args{Array(DType::fp32, {4, 5})};
  EXPECT_EQ(find_operator("fixed").output_specs(&args)[0].shape, (Dims{4, 1}));
}

TEST(Plugin, PassesOnAnExceptionFromAnyThread) {
  load("failing", NAN);
  for (const int threads : {1, 3})
    EXPECT_EQ(refusal(ErrorKind::plugin, [&] { result_of(find_operator("failing"), threads); }),
              "[failing] the plug-in failed: no value");
}

// An output of zeros, and inputs of any shape and type over enough memory.
class Loops : public testing::Test {
 protected:
  Tensor input(const Dims& shape, DType type = DType::fp32) { return {ones_.data(), type, shape}; }
  void add(const Tensor& first, const Tensor& second) const {
    map_elements<float>({.threads = 1}, 1, std::plus{}, out, first, second);
  }

  std::vector<float> written = std::vector<float>(12);
  Tensor out{written.data(), DType::fp32, {3, 4}};

 private:
  std::vector<float> ones_ = std::vector<float>(64, 1);
};

TEST_F(Loops, TakeInputsThatBroadcast) {
  for (const Dims& shape : std::vector<Dims>{{3, 4}, {4}, {3, 1}, {}, {1, 1, 4}}) {
    std::ranges::fill(written, 0.0F);
    add(input({3, 4}), input(shape));
    EXPECT_EQ(written, std::vector<float>(12, 2)) << to_text(shape);
  }
}

TEST_F(Loops, RefuseOtherShapesBeforeTheyWrite) {
  for (const Dims& shape : std::vector<Dims>{{3, 3}, {2, 4}, {3, 5}, {0}, {12}, {2, 3, 4}}) {
    const Tensor other = input(shape);
    EXPECT_EQ(refusal(ErrorKind::value, [&] { add(input({3, 4}), other); }),
              text("tensor 2 of a loop: expected a shape that broadcasts to [3, 4], got ", shape));
    refusal(ErrorKind::value, [&] {
      for_each_run<2>({.threads = 1}, 1, {&out, &other}, [](auto&&...) { ADD_FAILURE(); });
    });
  }
  EXPECT_EQ(written, std::vector<float>(12));

  const Tensor narrower = input({3, 2});
  const Tensor shorter = input({2, 4});
  EXPECT_EQ(RowWalk<2>({&out, &narrower}, 0).run(), 3);
  refusal(ErrorKind::value, [&] { RowWalk<2>({&out, &shorter}, 0); });
}

TEST_F(Loops, RefuseOtherTypesBeforeTheyWrite) {
  for (const DType type : {DType::fp16, DType::fp64, DType::int32, DType::none})
    EXPECT_EQ(refusal(ErrorKind::type, [&] { add(input({3, 4}, type), input({3, 4})); }),
              text("tensor 1 of a loop: expected fp32, got ", type));
  const auto copy_as = [&]<class T>(T) {
    map_elements<T>({.threads = 1}, 1, std::identity{}, out, input({4}));
  };
  refusal(ErrorKind::type, [&] { copy_as(double{}); });
  refusal(ErrorKind::type, [&] { copy_as(uint64_t{}); });
  EXPECT_EQ(written, std::vector<float>(12));
  copy_as(uint32_t{});
  EXPECT_EQ(written, std::vector<float>(12, 1));
}

TEST(Plugin, IsReplacedWhileOtherThreadsCallIt) {
  load("replaced", 0);
  set_tile("replaced", "grain", 2);
  const Operator& first = find_operator("replaced");
  const std::jthread caller([&] {
    for (double last = 0; last < 20;)
      ASSERT_LE(std::exchange(last, result_of(first.latest())),
                result_of(find_operator("replaced")));
  });
  for (int value = 1; value <= 20; ++value) load("replaced", static_cast<float>(value), true);
  EXPECT_EQ(result_of(first), 0);
  EXPECT_EQ(tiling("replaced")[0].size, 2);
}

TEST(Plugin, KeepsItsOperatorUnlessAReplacementIsAskedForAndFits) {
  load("kept", 1);
  const auto refused = [](bool replace, const Change& change) {
    return refusal(ErrorKind::value, [&] { load("kept", 2, replace, change); });
  };
  EXPECT_TRUE(refused(false, {}).ends_with("taken by an earlier load of this plug-in"));
  EXPECT_TRUE(refused(true, editing([](auto& op) { op.arguments[0].types.push_back(DType::fp64); }))
                  .ends_with("a change to x"));
  EXPECT_TRUE(refused(true, editing([](auto& op) { op.defaults[offsetof(Args, count)] = {}; }))
                  .ends_with("another default for count"));
  EXPECT_TRUE(
      refused(true, editing([](auto& op) { op.name = "rope"; })).ends_with("taken by a built-in"));
  EXPECT_EQ(result_of(find_operator("kept")), 1);
}

TEST(Plugin, IsRefusedForADeclarationThatABindingCouldNotFollow) {
  const std::vector<std::pair<void (*)(Declaration&), std::string>> faults = {
      {[](auto& op) { op.name = "two words"; }, "no keyword"},
      {[](auto& op) { op.arguments[1].name = "lambda"; }, "no keyword"},
      {[](auto& op) { op.arguments[1].name = "x"; }, "a name of its own"},
      {[](auto& op) { op.arguments[1].name = "out"; }, "only an output named out"},
      {[](auto& op) { op.arguments[1].offset = 8; }, "a field of its own"},
      {[](auto& op) { op.arguments[1].offset = -8; }, "the schema's own struct"},
      {[](auto& op) { op.arguments[1].role = Role::choice; }, "a default among the choices"},
      {[](auto& op) { op.arguments[0].optional = true; }, "always given"},
      {[](auto& op) { op.arguments[0].types.clear(); }, "known types"},
      {[](auto& op) { op.arguments[0].is_differentiated = true; }, "a backward kernel"},
      {[](auto& op) { op.arguments[2].rule.like = 7; }, "the type of a tensor"},
      {[](auto& op) { op.arguments[2].rule.only_if = 1; }, "a flag"},
      {[](auto& op) { op.arguments[2].rule.axes[0].axis = 9; }, "the inputs' axes"},
      {[](auto& op) { op.arguments[2].autocast = Autocast::low; }, "only inputs cast"},
      {[](auto& op) { op.arguments.pop_back(); }, "an output or an updated tensor"},
      {[](auto& op) { op.forward.backends.clear(); }, "a kernel"},
      {[](auto& op) { op.tiles[0].standard = 3; }, "its standard among them"},
  };
  const size_t before = list_operators().size();
  for (const auto& [edit, rule] : faults) {
    const std::string message =
        refusal(ErrorKind::value, [&, fault = edit] { load("faulty", 1, false, editing(fault)); });
    EXPECT_NE(message.find(rule), std::string::npos) << message;
  }
  EXPECT_EQ(list_operators().size(), before);
}

TEST(Plugin, MayHaveSixtyFourTensors) {
  const auto load_with = [](int inputs) {
    return load("wide", 1, false, editing([=](Declaration& op) {
                  Argument input = op.arguments[0];
                  Argument out = op.arguments[2];
                  out.rule.axes = {{}};
                  op.arguments.clear();
                  for (int i = 0; i < inputs; ++i) {
                    input.name = text("x", i);
                    input.offset = i * sizeof(Tensor);
                    op.arguments.push_back(input);
                  }
                  out.offset = inputs * sizeof(Tensor);
                  op.arguments.push_back(out);
                  op.defaults.assign((inputs + 1) * sizeof(Tensor), {});
                  op.forward.backends[0].kernel.run = [=](const void* args,
                                                          const Context& /*context*/) {
                    const auto* const tensors = static_cast<const Tensor*>(args);
                    for (const Tensor& each : std::span(tensors, inputs))
                      *static_cast<float*>(tensors[inputs].data) += *static_cast<float*>(each.data);
                  };
                }));
  };
  EXPECT_NE(refusal(ErrorKind::value, [&] { load_with(64); }).find("at most 64 arguments"),
            std::string::npos);
  load_with(63);
  Call call(find_operator("wide"));
  std::array<float, 64> values{};
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>(i);
    call.set_tensor(call.op().arguments[i], {&values[i], DType::fp32, {1}});
  }
  call.op().run(call.args(), {});
  EXPECT_EQ(values[63], 63 * 64 / 2);
}

TEST(Plugin, IsRefusedWholeIfItsBackwardOperatorsNameIsTaken) {
  load("half_backward");
  const Change with_backward = [](Schema<Args>& schema, Declaration* op) {
    if (op != nullptr) return;
    schema.differentiates(schema.args.x);
    schema.backward_kernel(DeviceType::cpu, [](auto&&...) {});
  };
  EXPECT_TRUE(refusal(ErrorKind::value, [&] {
                load("half", 1, false, with_backward);
              }).starts_with("half_backward: "));
  refusal(ErrorKind::value, [] { find_operator("half"); });
}

}  // namespace
}  // namespace latentops::test
