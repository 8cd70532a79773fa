// Where our kernels beat the host's. The rules come from the benchmarks in docs/performance.md, and
// read no clock, so a graph is planned the same way every time.
#include "cpu/features.h"
#include "graph/values.h"
#include "latentops/graph_passes.h"
#include "latentops/numbers.h"
#include "ops/conv2d_3x3/winograd.h"

namespace latentops::graph {
namespace {

constexpr int64_t kLeastChannels = 32;
constexpr int64_t kLeastTiles = 16;
constexpr int64_t kLeastQueries = 16;
constexpr int64_t kWidestHead = 192;
constexpr int64_t kLeastActivations = 1 << 14;

// These say why the host is faster, or nothing.

std::string against_convolution(const Graph& graph, const Node& node) {
  const Dims& out = graph[node.results[0]].spec.shape;
  if (graph[source_of(node)].spec.shape[3] < kLeastChannels)
    return text("the direct form is faster below ", kLeastChannels, " input channels");
  if (out[0] * ceil_div(out[1], cpu::kTileSide) * ceil_div(out[2], cpu::kTileSide) < kLeastTiles)
    return text("the direct form is faster below ", kLeastTiles, " tiles of 4 x 4 pixels");
  return {};
}

std::string against_attention(const Graph& graph, const Node& node) {
  const Dims& q = graph[source_of(node)].spec.shape;
  const Dims& k = graph[std::get<Value>(node.operands[1])].spec.shape;
  if (q[3] > kWidestHead) return text("the host is faster on heads wider than ", kWidestHead);
  // Ours gains by reading keys that heads share only once, and by widening them in registers.
  if (q[1] < kLeastQueries && q[2] == k[2] && graph[source_of(node)].spec.dtype == DType::fp32)
    return text("in fp32 the host is as fast below ", kLeastQueries, " queries for a head of keys");
  return {};
}

std::string against_activation(const Graph& graph, const Flow& flow, const Node& node,
                               const Options& options) {
  const int producer = flow.producer(source_of(node));
  if (producer >= 0 && graph.nodes[producer].kind == Kind::operation) return {};
  if (options.host_compiles) return "the host's compiler fuses it with its neighbours";
  const Tensor x = dense_tensor(graph, source_of(node));
  if (x.elements() < kLeastActivations)
    return text("a call of its own does not pay below ", kLeastActivations, " values");
  return x.rank() >= 4 ? "the host keeps an image's layout" : "";
}

std::string against(const Graph& graph, const Flow& flow, const Node& node,
                    const Options& options) {
  const TensorSpec& x = graph[source_of(node)].spec;
  const bool multiplies = node.name == "conv2d_3x3" || node.name == "attention";
  // Our convolution multiplies in fp32. Our AMX attention is no faster than torch's at most of
  // Stable Diffusion's widths.
  if (multiplies && x.dtype == DType::bf16 && cpu::includes(cpu::cpu_features(), cpu::kAmx))
    return "the host has this CPU's matrix unit";
  if (node.name == "conv2d_3x3") return against_convolution(graph, node);
  if (node.name == "attention") return against_attention(graph, node);
  if (is_activation(node)) return against_activation(graph, flow, node, options);
  const int producer = flow.producer(source_of(node));
  if (node.name == "group_norm" && x.shape.rank() != 4 && producer >= 0 &&
      graph.nodes[producer].kind == Kind::permute)
    return "its channels may not lie last";
  return {};
}

}  // namespace

void choose(Graph& graph, const Options& options, Report& report) {
  const Flow flow(graph);
  for (Node& node : graph.nodes) {
    if (node.kind != Kind::offer) continue;
    const std::string reason = options.force ? "" : against(graph, flow, node, options);
    if (reason.empty()) {
      node.kind = Kind::operation;
      node.is_replacement = true;
    } else {
      report.near_misses.push_back({node.name, node.label, reason});
    }
  }
}

}  // namespace latentops::graph
