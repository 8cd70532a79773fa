// Patterns, passes of the caller's own, replay, and what a graph refuses.
#include <thread>

#include "graph_support.h"
#include "latentops/plugin.h"
#include "plugins/adapt.h"

namespace latentops::test {
namespace {

using Counts = std::map<std::string, int>;
constexpr DType kFp32 = DType::fp32;

// Optimises a copy, which must give the same results.
graph::Report report_for(const Graph& original) {
  Graph changed = original;
  graph::Report report = graph::optimize(changed, {.force = true});
  EXPECT_TRUE(are_near(results_of(changed), results_of(original)));
  return report;
}

// `between` runs between the two writes.
Graph cache_write_in_steps(const std::function<void(Graph&, Value cache, Value key)>& between) {
  Graph graph;
  const Value cache = graph.input({kFp32, {2, 4, 12}});
  const Value kv = graph.input({kFp32, {3, 12}});
  const Value angles = graph.input({kFp32, {3, 4}});
  const Value slots = graph.input({DType::int64, {3}});
  const Value gamma = graph.input({kFp32, {8}}, Stage::weights);
  const Value latent =
      graph.offer("rms_norm", {{"x", graph.slice(kv, 1, 0, 8)}, {"gamma", gamma}})[0];
  const Value key = graph.offer(
      "rope",
      {{"x", graph.slice(kv, 1, 8, 12)}, {"cos", angles}, {"sin", angles}, {"rope", "pairs"}})[0];
  write_rows(graph, graph.slice(cache, 2, 0, 8), latent, slots);
  between(graph, cache, key);
  write_rows(graph, graph.slice(cache, 2, 8, 12), key, slots);
  return graph;
}

TEST(Graph, FusesACacheWriteUnlessSomethingComesBetween) {
  EXPECT_EQ(report_for(cache_write_in_steps([](Graph&, Value, Value) {})).replaced,
            (Counts{{"cache_write", 1}}));
  const auto reason = [](const std::function<void(Graph&, Value, Value)>& between) {
    const graph::Report report = report_for(cache_write_in_steps(between));
    EXPECT_EQ(report.replaced, (Counts{{"rms_norm", 1}, {"rope", 1}}));
    return report.near_misses.at(0).reason;
  };
  EXPECT_EQ(
      reason([](Graph& graph, Value cache, Value) { graph.output(add(graph, cache, cache)); }),
      "add reads what it writes between its steps");
  EXPECT_EQ(reason([](Graph& graph, Value cache, Value) { negate_in_place(graph, cache); }),
            "negate writes one of its values between its steps");
  EXPECT_EQ(reason([](Graph& graph, Value, Value key) { graph.output(key); }),
            "the result of rope is returned");
}

struct AddTwice {
  static constexpr std::string_view kName = "add_twice";

  Tensor x{};
  Tensor y{};
  Tensor out{};
};

Declaration add_twice(const std::string& pattern) {
  Schema<AddTwice> schema;
  schema.input("x", schema.args.x, {kFp32});
  schema.input("y", schema.args.y, {kFp32});
  schema.output("out", schema.args.out, schema.args.x);
  schema.kernel(DeviceType::cpu, [](const AddTwice& args, const Context&) {
    for (int64_t i = 0; i < args.x.elements(); ++i)
      write_value(args.out, i, read_value(args.x, i) + 2 * read_value(args.y, i));
  });
  schema.fuses(pattern);
  return schema.finish();
}

TEST(Graph, AppliesAPluginsPatternInEitherOrderOfASum) {
  static const Exported exported(
      "patterns", {[] { return add_twice("once = plus(x, y, 1); out = add(once, y)"); }});
  register_plugin(adapt(&exported.info()), true);
  for (const double factor : {1, 2}) {
    Graph graph;
    const Value x = graph.input({kFp32, {5}});
    const Value y = graph.input({kFp32, {5}});
    const Value once = add(graph, x, y);
    graph.nodes.back().name = "plus";
    graph.nodes.back().operands.emplace_back(factor);
    graph.output(add(graph, y, once));
    EXPECT_EQ(report_for(graph).replaced, (factor == 1 ? Counts{{"add_twice", 1}} : Counts{}));
  }
}

TEST(Graph, AsksAPluginWhetherItWantsAMatch) {
  static const Exported exported(
      "patterns", {[] {
        Declaration declared = add_twice("once = add(x, y); out = add(once, y)");
        declared.declines = [](const void* args, const Site& site) {
          const int64_t size = static_cast<const AddTwice*>(args)->x.elements();
          return size > 8 || site.follows_operator ? "" : text("only ", size, " values");
        };
        return declared;
      }});
  register_plugin(adapt(&exported.info()), true);
  const auto report_at = [](int64_t size, bool follows, const graph::Options& options = {}) {
    Graph graph;
    const Value y = graph.input({kFp32, {size}});
    const Value x = follows ? graph.call("silu", {{"x", y}})[0] : graph.input({kFp32, {size}});
    graph.output(add(graph, add(graph, x, y), y));
    return graph::optimize(graph, options);
  };
  EXPECT_EQ(report_at(5, false).near_misses.at(0).reason, "only 5 values");
  EXPECT_EQ(report_at(5, false).replaced, Counts{});
  for (const graph::Report& report :
       {report_at(9, false), report_at(5, true), report_at(5, false, {.force = true})})
    EXPECT_EQ(report.replaced, (Counts{{"add_twice", 1}}));
  register_plugin({"patterns", {add_twice("out = twice(x, y)")}}, true);  // for the other tests
}

TEST(Graph, RefusesAPatternThatIsNotWellFormed) {
  for (const char* pattern :
       {"", "out = add(x, y", "out = add(x, z)", "sum = add(x, y)", "x = add(x, y)",
        "out = add(x, y) extra", "out = add(x, 1x)", "out = add(x, 'open)"}) {
    const auto load = [&] { register_plugin({"bad", {add_twice(pattern)}}, false); };
    EXPECT_NE(refusal(ErrorKind::value, load).find("expected a pattern with"), std::string::npos);
  }
}

// Two operators, with one value between them.
Graph small_graph() {
  Graph graph;
  const Value normed = graph.offer("layer_norm", {{"x", graph.input({kFp32, {3, 8}})}})[0];
  graph.output(graph.call("sigmoid", {{"x", normed}})[0]);
  return graph;
}

TEST(Graph, TakesAPassOfTheCallersAndChecksItsWork) {
  std::vector<graph::Pass> passes = graph::standard_passes();
  passes.insert(passes.begin(), {"skip the norm", [](Graph& graph, const auto&, auto&) {
                                   graph.nodes[1].operands[0] = graph.inputs[0];
                                 }});
  Graph graph = small_graph();
  EXPECT_EQ(graph::optimize(graph, {}, passes).operators, 1);

  passes[0].run = [](Graph& given, const auto&, auto&) { std::ranges::reverse(given.nodes); };
  graph = small_graph();
  EXPECT_EQ(refusal(ErrorKind::value, [&] { graph::optimize(graph, {}, passes); }),
            "[graph] nodes: expected each value to be made before its use, got value 1");
  EXPECT_EQ(graph.nodes[0].name, "layer_norm");
}

TEST(Graph, IsCheckedAgainWhenALayoutChangesAndIsSharedByThreads) {
  Graph graph = small_graph();
  EXPECT_EQ(graph::optimize(graph).native_calls, 1);
  const graph::Program program(graph, {});
  const auto work = [&](uint64_t seed) {
    Random random(seed);
    for (int call = 0; call < 50; ++call) {
      const Array x(kFp32, {3, 8}, random.pick({Spacing::dense, Spacing::everywhere}), random);
      x.fill([&](int64_t) { return random.real(-2, 2); });
      const std::array<Array, 3> out = {Array(kFp32, x.shape), Array(kFp32, x.shape),
                                        Array(kFp32, x.shape)};
      program(std::array<Tensor, 1>{x}, std::array<Tensor, 1>{out[0]});
      layer_norm({.x = x, .out = out[1]});
      sigmoid({out[1], out[2]});
      ASSERT_EQ(out[0].row(2), out[2].row(2));
    }
  };
  const std::jthread other(work, 1);
  work(2);
}

TEST(Graph, ChecksIndicesAndOverlapsAtEveryReplay) {
  Graph graph = cache_write_in_steps([](Graph&, Value, Value) {});
  graph::optimize(graph);
  const Array cache(kFp32, {2, 4, 12});
  const Array kv = Array(kFp32, {3, 12}).fill(1);
  const Array slots = indices({0, 1, 2});
  const Array gamma = Array(kFp32, {8}).fill(1);
  std::array<Tensor, 4> inputs = {cache, kv, Tensor(kv.data, kFp32, {3, 4}), slots};
  const graph::Program program(graph, std::array<Tensor, 1>{gamma});
  program(inputs, {});
  cache.reset();
  slots.set(2, 8);
  EXPECT_TRUE(
      refusal(ErrorKind::index, [&] { program(inputs, {}); }).starts_with("[cache_write] slots"));
  slots.set(2, 2);
  inputs[1].data = cache.data;
  EXPECT_TRUE(refusal(ErrorKind::value, [&] { program(inputs, {}); }).ends_with("an overlap"));
  EXPECT_TRUE(cache.only_wrote({}));
}

TEST(Graph, NamesWhatItRefuses) {
  Graph graph = small_graph();
  const Value x = graph.inputs[0];
  const auto names = [](const char* start, const std::function<void()>& call) {
    const std::string message = refusal(ErrorKind::value, call);
    EXPECT_TRUE(message.starts_with(start)) << message;
  };
  names("[graph] value", [&] { graph.output(Value{99}); });
  names("[graph] shape", [&] { graph.input({kFp32, {-1}}); });
  names("[permute] axes", [&] { graph.permute(x, {0, 0}); });
  names("[reshape] shape", [&] { graph.reshape(x, {5}); });
  names("[group_norm] groups", [&] { graph.call("group_norm", {{"x", x}, {"groups", 3}}); });
  names("[silu] out", [&] { graph.call("silu", {{"x", x}, {"out", x}}); });
  names("[host] written", [&] { graph.host({.name = "f", .written = {x}}); });

  const graph::Program program(graph, {});
  const Array memory = Array(kFp32, {3, 8}).fill(1);
  const Array other(kFp32, {3, 8});
  const std::array<Tensor, 1> inputs = {memory};
  names("[graph] inputs:", [&] { program({}, inputs); });
  names("[graph] outputs[0]", [&] { program(inputs, inputs); });
  names("[graph] inputs[0]", [&] { program(std::array{memory.slice(0, 0, 2)}, inputs); });
  std::array<std::byte, 8> little{};
  names("[graph] workspace",
        [&] { program(inputs, std::array<Tensor, 1>{other}, {.workspace = little}); });
  graph.output(x);
  names("[graph] outputs:", [&] { const graph::Program refused(graph, {}); });
}

TEST(Graph, DrawsNamesAsText) {
  Graph graph = small_graph();
  graph.nodes[0].label = "a\"];\n\\N&lt;";
  EXPECT_NE(to_graphviz(graph).find(R"(label="layer_norm\na\"]; \\N&amp;lt;"];)"),
            std::string::npos);
}

}  // namespace
}  // namespace latentops::test
