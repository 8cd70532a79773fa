// Builds a residual block of a diffusion model as a graph, optimises it, and runs it.
#include <latentops/graph_passes.h>
#include <latentops/graph_program.h>
#include <latentops/loops.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <vector>

namespace lo = latentops;
using lo::graph::Value;

namespace {

constexpr auto kFp32 = lo::DType::fp32;
const lo::Dims kImage = {1, 16, 16, 32};
const lo::Dims kTaps = {32, 32, 3, 3};

// A step of our own, which the optimiser cannot look into.
void add(std::span<const lo::Tensor> given, std::span<const lo::Tensor> results,
         const lo::Context& context) {
  const auto sum = [](float a, float b) { return a + b; };
  lo::map_elements<float>(context, 1 << 16, sum, results[0], given[0], given[1]);
}

lo::graph::Graph residual_block() {
  lo::graph::Graph graph;
  const Value x = graph.input({kFp32, kImage});
  const Value taps = graph.input({kFp32, kTaps}, lo::graph::Stage::weights);
  Value h = x;
  for (int layer = 0; layer < 2; ++layer) {
    h = graph.call("group_norm", {{"x", h}, {"groups", 8}})[0];
    h = graph.call("silu", {{"x", h}})[0];
    h = graph.call("conv2d_3x3", {{"x", h}, {"weight", taps}})[0];
  }
  graph.output(graph.host(
      {.name = "add", .operands = {x, h}, .results = {{kFp32, kImage}}, .function = add})[0]);
  return graph;
}

std::vector<float> waves(const lo::Dims& shape) {
  std::vector<float> values(lo::Tensor(nullptr, kFp32, shape).elements());
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i * i % 97));
  return values;
}

std::vector<float> run(const lo::graph::Graph& graph) {
  const std::vector<float> taps = waves(kTaps);
  const std::vector<float> image = waves(kImage);
  std::vector<float> result(image.size());
  const lo::graph::Program program(graph, std::array{lo::Tensor(taps.data(), kFp32, kTaps)});
  program(std::array{lo::Tensor(image.data(), kFp32, kImage)},
          std::array{lo::Tensor(result.data(), kFp32, kImage)});
  return result;
}

}  // namespace

int main() {
  lo::graph::Graph graph = residual_block();
  const std::vector<float> before = run(graph);
  std::puts(to_text(lo::graph::optimize(graph)).c_str());
  const std::vector<float> after = run(graph);
  bool is_near = true;
  for (size_t i = 0; i < before.size(); ++i) is_near &= std::abs(after[i] - before[i]) < 1e-2F;
  std::printf("same results: %s\n", is_near ? "yes" : "no");
}
