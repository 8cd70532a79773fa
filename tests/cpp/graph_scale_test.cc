// Graphs so large that a pass or a call that was quadratic would take from many seconds to hours.
#include <map>

#include "graph_support.h"
#include "latentops/plugin.h"
#include "plugins/adapt.h"

namespace latentops::test {
namespace {

using Counts = std::map<std::string, int>;
const TensorSpec kRow{DType::fp32, {4}};

// Smaller in the slow builds, which take only a share of the random cases too.
int scaled(int count) {
  int percent = 0;
  for_each_seed(100, [&](Random&) { ++percent; });
  return count * percent / 100;
}

// The names of the nodes that `fuse` leaves.
Counts after_fusing(Graph graph) {
  graph::Report report;
  graph::fuse(graph, {}, report);
  graph.validate();
  Counts names;
  for (const graph::Node& node : graph.nodes) ++names[node.name];
  return names;
}

Value opaque(Graph& graph, const char* name, std::vector<graph::Operand> operands,
             const TensorSpec& result = kRow) {
  return graph.host({.name = name, .operands = std::move(operands), .results = {result}})[0];
}

TEST(LargeGraphs, FuseMatchesThatInterleave) {
  const int count = scaled(10'000);
  Graph graph;
  const Value x = graph.input(kRow);
  std::vector<Value> norms(count);
  for (Value& norm : norms) norm = graph.call("layer_norm", {{"x", x}})[0];
  for (const Value norm : norms) graph.output(graph.call("gelu", {{"x", norm}})[0]);
  EXPECT_EQ(after_fusing(graph), (Counts{{"layer_norm_gelu", count}}));
}

// A sum cannot move down to its norm until the next sum, which reads it, has moved.
TEST(LargeGraphs, FuseMatchesThatEachWaitForTheNext) {
  const int count = scaled(5'000);
  Graph graph;
  const Value x = graph.input(kRow);
  std::vector<Value> sums(count);
  Value last = x;
  for (Value& sum : sums) sum = last = add(graph, last, x);
  const Value gamma = opaque(graph, "late", {x});
  for (const Value sum : sums)
    graph.output(graph.call("rms_norm", {{"x", sum}, {"gamma", gamma}})[0]);
  EXPECT_EQ(after_fusing(graph), (Counts{{"add_rms_norm", count}, {"late", 1}}));
}

struct Gated {
  static constexpr std::string_view kName = "gated";

  Tensor x{};
  Tensor y{};
  Tensor out{};
};

// The second step shares no value with the first: only the third joins them.
Declaration declare_gated() {
  Schema<Gated> schema;
  schema.input("x", schema.args.x, {DType::fp32});
  schema.input("y", schema.args.y, {DType::fp32});
  schema.output("out", schema.args.out, schema.args.x);
  schema.kernel(DeviceType::cpu, [](const Gated&, const Context&) {});
  schema.fuses("a = gate(x); b = up(y); out = mul(a, b)");
  return schema.finish();
}

TEST(LargeGraphs, FuseStepsThatOnlyALaterOneJoins) {
  static const Exported exported("gates", {declare_gated});
  register_plugin(adapt(&exported.info()), true);
  const int count = scaled(5'000);
  Graph graph;
  const Value x = graph.input(kRow);
  std::vector<Value> gates(count);
  std::vector<Value> ups(count);
  for (Value& gate : gates) gate = opaque(graph, "gate", {x});
  for (Value& up : ups) up = opaque(graph, "up", {x});
  for (int i = 0; i < count; ++i) graph.output(opaque(graph, "mul", {ups[i], gates[i]}));
  EXPECT_EQ(after_fusing(graph), (Counts{{"gated", count}}));
}

TEST(LargeGraphs, SinkWritesToManyCachesIntoOneRun) {
  Graph graph;
  graph.inputs_may_overlap = false;
  const Value slots = graph.input({DType::int64, {1}});
  const Value key = graph.input({DType::fp32, {1, 4}});
  for (int i = scaled(50'000); i > 0; --i) {
    const Value cache = graph.input({DType::fp32, {1, 1, 4}});
    graph.call("indexer_cache_write", {{"key_cache", cache}, {"k", key}, {"slots", slots}});
  }
  graph::Report report;
  graph::sink(graph, {}, report);
  EXPECT_EQ(graph::end_of_run(graph, 0), graph.nodes.size());
}

TEST(LargeGraphs, GetAnArenaForValuesThatAreAllAliveAtOnce) {
  const int count = scaled(300'000);
  Graph graph;
  const std::vector<Value> values =
      graph.host({.name = "make",
                  .results = std::vector(count, kRow),
                  .function = [](Tensors, Tensors, const Context&) {}});
  graph::Report report;
  graph::reuse_memory(graph, {}, report);
  for (int i = 0; i < count; ++i) ASSERT_EQ(graph[values[i]].offset, 64 * i);
}

// Values of many sizes are all alive while a chain of small ones, which need two places, goes by.
TEST(LargeGraphs, GetAnArenaWithNoOverlapAndNoWaste) {
  const int count = scaled(2'000);
  Random random(0);
  Graph graph;
  const Value x = graph.input(kRow);
  const auto made_from = [&](Value from, int64_t lines) {
    const Value value = opaque(graph, "make", {from}, {DType::uint8, {64 * lines}});
    graph.nodes.back().function = [](Tensors, Tensors, const Context&) {};
    return value;
  };
  std::vector<Value> lasting(count);
  for (Value& value : lasting) value = made_from(x, random.between(2, 1000));
  std::vector<Value> chain{made_from(x, 1)};
  for (int i = 0; i < count; ++i) chain.push_back(made_from(chain.back(), 1));
  for (const Value value : lasting) opaque(graph, "read", {value});
  graph::Report report;
  graph::reuse_memory(graph, {}, report);

  for (size_t i = 2; i < chain.size(); ++i)
    ASSERT_EQ(graph[chain[i]].offset, graph[chain[i - 2]].offset);
  lasting.insert(lasting.end(), chain.begin(), chain.begin() + 2);
  std::ranges::sort(lasting, {}, [&](Value value) { return graph[value].offset; });
  int64_t end = 0;
  for (const Value value : lasting) {
    ASSERT_EQ(graph[value].offset, end);
    end += graph[value].spec.shape[0];
  }
  EXPECT_EQ(graph.arena_size, static_cast<size_t>(end));
}

TEST(LargeGraphs, RunWithManyResultsAndStillFindAnOverlap) {
  const int count = scaled(30'000);
  Graph graph;
  const Value x = graph.input({DType::fp32, {1}});
  for (int i = 0; i < count; ++i) graph.output(graph.call("sigmoid", {{"x", x}})[0]);
  graph::Report report;
  graph::sink(graph, {}, report);
  const graph::Program program(graph, {});
  const graph::Run run(graph, 0);

  // The input, and then the results by falling address.
  std::vector<float> memory(count + 1);
  std::vector<Tensor> tensors;
  for (int i = count; i >= 0; --i) tensors.emplace_back(&memory[i], DType::fp32, Dims{1});
  const auto call_program = [&] {
    program(std::span(tensors).first(1), std::span(tensors).subspan(1));
  };
  for (int call = 0; call < 2; ++call) {
    std::ranges::fill(memory, 0.0F);
    call_program();
    EXPECT_EQ(std::ranges::count(memory, 0.5F), count);
  }
  run(tensors, {});

  const int middle = count / 2;
  for (const int other : {0, 1}) {
    tensors[1 + middle].data = tensors[other].data;
    EXPECT_TRUE(
        refusal(ErrorKind::value, call_program).starts_with(text("[graph] outputs[", middle, "]")));
  }
  tensors[1 + middle].data = tensors[0].data;
  EXPECT_TRUE(refusal(ErrorKind::value, [&] { run(tensors, {}); }).ends_with("an overlap"));
}

}  // namespace
}  // namespace latentops::test
