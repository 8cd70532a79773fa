// Random graphs with writes and shared values, against the same graphs with no pass.
#include <algorithm>
#include <map>

#include "graph_support.h"

namespace latentops::test {
namespace {

constexpr int64_t kSide = 4;

// Each value is a cube, so any step may follow any other.
class RandomGraph {
 public:
  explicit RandomGraph(Random& random) : random_(random) {
    const TensorSpec cube{DType::fp32, {kSide, kSide, kSide, kSide}};
    gamma_ = graph.input({DType::fp32, {kSide}}, Stage::weights);
    taps_ = graph.input({DType::fp32, {kSide, kSide, 3, 3}}, Stage::weights);
    values_ = {graph.input(cube, Stage::fixed), graph.input(cube), graph.input(cube)};
    is_writable_ = {false, true, true};
    for (int64_t steps = random.between(4, 30); steps > 0; --steps) add_step();
    graph.output(add(graph, values_.back(), pick()));
    graph.output(graph.call("sigmoid", {{"x", pick()}})[0]);
  }

  Graph graph;

 private:
  size_t position() {
    const int64_t last = std::ssize(values_) - 1;
    return random_.one_in(4) ? random_.between(0, last) : last - random_.between(0, 1);
  }
  Value pick() { return values_[position()]; }

  Value offer(std::string_view op, const graph::NamedOperands& arguments) {
    return graph.offer(op, arguments)[0];
  }

  void keep(Value value, bool is_writable = true) {
    values_.push_back(value);
    is_writable_.push_back(is_writable);
  }

  void add_step() {
    const size_t at = position();
    const Value x = values_[at];
    switch (random_.between(0, 13)) {
      case 0: return keep(offer("layer_norm", {{"x", x}, {"bias", gamma_}, {"epsilon", 1}}));
      case 1: return keep(offer("gelu", {{"x", x}}));
      case 2: return keep(offer("group_norm", {{"x", x}, {"groups", 2}, {"epsilon", 1}}));
      case 3: return keep(offer("silu", {{"x", x}}));
      case 4: return keep(offer("rms_norm", {{"x", x}, {"gamma", gamma_}, {"epsilon", 1}}));
      case 5:
      case 6: return keep(add(graph, x, pick()));
      case 7: return keep(graph.permute(x, {0, 3, 1, 2}), is_writable_[at]);
      case 8: return keep(graph.permute(x, {0, 2, 3, 1}), is_writable_[at]);
      case 9: {
        const Value image = offer("conv2d_3x3", {{"x", x}, {"weight", taps_}});
        return keep(offer("group_norm", {{"x", image}, {"groups", 1}}));
      }
      case 10: {
        const Value rows = graph.reshape(offer("silu", {{"x", x}}), {kSide * kSide, kSide * kSide});
        return keep(graph.reshape(offer("layer_norm", {{"x", rows}, {"epsilon", 1}}),
                                  Dims(graph[x].spec.shape)));
      }
      case 11: {
        const Value sum = add(graph, x, pick());
        write(position());
        return keep(offer("rms_norm", {{"x", sum}, {"gamma", gamma_}, {"epsilon", 1}}));
      }
      default: write(at);
    }
  }

  void write(size_t at) {
    if (is_writable_[at])
      negate_in_place(graph, graph.slice(values_[at], -1, random_.between(0, 2), 3));
  }

  Random& random_;
  Value gamma_{};
  Value taps_{};
  std::vector<Value> values_;
  std::vector<bool> is_writable_;
};

// Walks the nodes, and marks each byte of the arena with the value that was last made there.
testing::AssertionResult live_values_keep_their_bytes(const Graph& graph) {
  std::vector<Value> owners(graph.arena_size);
  std::map<Value, Value> bases;
  const auto bytes_of = [&](Value value) {
    const auto& [spec, stage, offset] = graph[value];
    const int64_t count = Tensor(nullptr, spec.dtype, spec.shape).elements() * size_of(spec.dtype);
    return offset < 0 ? std::span<Value>() : std::span(owners).subspan(offset, count);
  };
  for (const graph::Node& node : graph.nodes) {
    for (const Value value : node.results) {
      bases[value] =
          node.is_view() ? bases.try_emplace(node.viewed[0], node.viewed[0]).first->second : value;
      std::ranges::fill(bytes_of(value), value);
    }
    for (const std::vector<Value>& used : {node.tensors(), node.results}) {
      for (const Value value : used) {
        const Value base = bases.try_emplace(value, value).first->second;
        if (std::ranges::count(bytes_of(base), base) != std::ssize(bytes_of(base)))
          return testing::AssertionFailure() << node.name << " has a value that was overwritten";
      }
    }
  }
  for (const Value value : graph.outputs) {
    if (graph[value].offset >= 0) return testing::AssertionFailure() << "an output is in the arena";
  }
  return testing::AssertionSuccess();
}

// All the passes, each left out, each alone, and a shuffle.
std::vector<std::vector<graph::Pass>> lists_of_passes(Random& random) {
  const std::vector<graph::Pass> all = graph::standard_passes();
  std::vector<std::vector<graph::Pass>> lists{all, all};
  for (int64_t i = 1; i + 1 < std::ssize(all); ++i)
    std::swap(lists[1][i], lists[1][random.between(0, i)]);
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    lists.push_back({all[i]});
    std::vector<graph::Pass>& others = lists.emplace_back(all);
    others.erase(others.begin() + i);
  }
  return lists;
}

TEST(RandomGraphs, GiveTheSameResultsWithEachPassOnAndOff) {
  for_each_seed(200, [](Random& random) {
    const Graph original = RandomGraph(random).graph;
    const std::vector<double> expected = results_of(original);
    for (const std::vector<graph::Pass>& passes : lists_of_passes(random)) {
      Graph changed = original;
      graph::optimize(changed, {.force = !random.one_in(4)}, passes);
      ASSERT_TRUE(live_values_keep_their_bytes(changed)) << to_graphviz(changed);
      ASSERT_TRUE(are_near(results_of(changed), expected)) << to_graphviz(changed);
    }
  });
}

TEST(RandomGraphs, GiveEveryPassWorkToDo) {
  std::map<std::string, int> done;
  for (uint64_t seed = 0; seed < 100; ++seed) {
    Random random(seed);
    Graph changed = RandomGraph(random).graph;
    const graph::Report report = graph::optimize(changed, {.force = true});
    for (const auto& [op, count] : report.replaced) done[op] += count;
    for (const graph::NearMiss& miss : report.near_misses)
      ++done[miss.reason.find("writes") != std::string::npos ? "a write" : "a reader"];
    done["cancelled"] += report.transposes_cancelled;
    done["folded"] += report.folded;
    done["sunk"] += report.operators - report.native_calls;
    done["reused"] += report.bytes_after < report.bytes_before ? 1 : 0;
  }
  for (const char* work : {"layer_norm_gelu", "group_norm_silu", "add_rms_norm", "a write",
                           "a reader", "cancelled", "folded", "sunk", "reused"})
    EXPECT_GT(done[work], 0) << work;
}

}  // namespace
}  // namespace latentops::test
