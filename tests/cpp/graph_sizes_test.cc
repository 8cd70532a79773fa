// One optimised graph at other sizes, and reshapes of values that are not dense.
#include <numeric>

#include "graph_support.h"

namespace latentops::test {
namespace {

// Attention within the heads that two slices of one result hold.
struct Layer {
  explicit Layer(int64_t tokens) {
    const Value x = graph.input({DType::fp32, {tokens, 16}});
    const Value both = graph.offer("layer_norm", {{"x", graph.offer("gelu", {{"x", x}})[0]}})[0];
    const Value q = graph.reshape(graph.slice(both, 1, 0, 8), {1, tokens, 2, 4});
    const Value k = graph.reshape(graph.slice(both, 1, 8, 16), {1, tokens, 2, 4});
    graph.output(graph.offer("attention", {{"q", q}, {"k", k}, {"v", k}})[0]);
    for (const Value value : {x, q, k}) shapes.emplace_back(value, graph[value].spec.shape);
  }

  Graph graph;
  graph::Shapes shapes;
};

TEST(GraphSizes, AResizedGraphEqualsOneThatWasBuiltForThoseSizes) {
  Graph optimised = Layer(5).graph;
  graph::Report report = graph::optimize(optimised, {.force = true});
  for (const int64_t tokens : {0, 1, 3, 40}) {
    const Layer layer(tokens);
    const Graph resized = graph::resized(optimised, layer.shapes);
    EXPECT_TRUE(are_near(results_of(resized), results_of(layer.graph)));
    graph::count(resized, report);
    EXPECT_EQ(report.native_calls, 1);
    EXPECT_EQ(report.bytes_after, 2 * tokens * 16 * sizeof(float));
  }
}

TEST(GraphSizes, SaysWhenAnOperatorWouldDecideOtherwise) {
  Graph optimised = Layer(5).graph;
  EXPECT_FALSE(graph::optimize(optimised).replaced.contains("gelu"));
  EXPECT_TRUE(graph::decisions_hold(graph::resized(optimised, Layer(1023).shapes)));
  EXPECT_FALSE(graph::decisions_hold(graph::resized(optimised, Layer(1024).shapes)));
}

TEST(GraphSizes, NamesWhatItRefuses) {
  const Layer layer(5);
  const auto message_for = [&](const Dims& shape) {
    return refusal(ErrorKind::value,
                   [&] { graph::resized(layer.graph, {{layer.graph.inputs[0], shape}}); });
  };
  EXPECT_EQ(message_for({5}), "[graph] shapes: expected the rank of [5, 16], got [5]");
  EXPECT_TRUE(message_for({-1, 16}).starts_with("[graph] shape: expected sizes that are not"));
  EXPECT_EQ(message_for({6, 16}), "[reshape] shape: expected 48 elements, got [1, 5, 2, 4]");
}

// A view exists exactly if each element's offset is the sum of those of its indices alone.
bool has_a_view(const Tensor& x, const Dims& shape) {
  const auto offset_of = [&](int64_t element) {
    int64_t offset = 0;
    for (int axis = x.rank() - 1; axis >= 0; element /= x.shape[axis--])
      offset += element % x.shape[axis] * x.strides[axis];
    return offset;
  };
  const Dims steps = dense_strides(shape);
  for (int64_t element = 0; element < x.elements(); ++element) {
    int64_t sum = 0;
    for (int axis = 0; axis < shape.rank(); ++axis)
      sum += element / steps[axis] % shape[axis] * offset_of(steps[axis]);
    if (sum != offset_of(element)) return false;
  }
  return true;
}

TEST(GraphSizes, AReshapeJoinsARunExactlyIfItIsAView) {
  for_each_seed(300, [](Random& random) {
    const Dims sizes = {random.between(1, 3), random.between(1, 4), random.between(1, 4)};
    const int64_t kept = random.between(1, sizes[1]);
    const Dims axes = random.pick({Dims{0, 1, 2}, Dims{1, 0, 2}, Dims{0, 2, 1}, Dims{2, 0, 1}});
    Graph graph;
    const Value x = graph.input({DType::fp32, sizes});
    const Value seen =
        graph.permute(graph.slice(graph.call("silu", {{"x", x}})[0], 1, 0, kept), axes);
    Tensor layout(nullptr, DType::fp32, graph[seen].spec.shape);
    for (int axis = 0; axis < 3; ++axis)
      layout.strides[axis] = dense_strides(sizes)[static_cast<int>(axes[axis])];
    const int64_t first = std::gcd(layout.elements(), random.between(1, 6));
    const int64_t second = std::gcd(layout.elements() / first, random.between(1, 6));
    const Dims shape = {first, second, layout.elements() / first / second};
    Graph flat = graph;
    graph.output(graph.call("silu", {{"x", graph.reshape(seen, shape)}})[0]);
    flat.output(flat.call("silu", {{"x", seen}})[0]);

    const bool is_view = has_a_view(layout, shape);
    ASSERT_EQ(graph::optimize(graph, {}, {{"sink", graph::sink}}).native_calls, is_view ? 1 : 2);
    if (is_view) {
      ASSERT_TRUE(are_near(results_of(graph), results_of(flat)));
    }
  });
}

}  // namespace
}  // namespace latentops::test
