// Host steps in plain fp32, and a graph's results on the tests' arrays.
#pragma once

#include <vector>

#include "core/elements.h"
#include "latentops/graph_passes.h"
#include "latentops/graph_program.h"
#include "support.h"

namespace latentops::test {

using graph::Graph;
using graph::Stage;
using graph::Value;
using Tensors = std::span<const Tensor>;

inline Value add(Graph& graph, Value a, Value b) {
  const auto run = [](Tensors in, Tensors out, const Context&) {
    for (int64_t i = 0; i < out[0].elements(); ++i)
      write_value(out[0], i, read_value(in[0], i) + read_value(in[1], i));
  };
  return graph.host(
      {.name = "add", .operands = {a, b}, .results = {graph[a].spec}, .function = run})[0];
}

inline void negate_in_place(Graph& graph, Value x) {
  const auto run = [](Tensors in, Tensors, const Context&) {
    for (int64_t i = 0; i < in[0].elements(); ++i) write_value(in[0], i, -read_value(in[0], i));
  };
  graph.host({.name = "negate", .operands = {x}, .written = {x}, .function = run});
}

inline void write_rows(Graph& graph, Value cache, Value rows, Value slots) {
  const auto run = [](Tensors in, Tensors, const Context&) {
    for (int64_t token = 0; token < in[2].elements(); ++token)
      write_row(in[0], read_index(in[2], token), read_row(in[1], token));
  };
  graph.host({.name = "write_rows",
              .operands = {cache, rows, slots},
              .written = {cache},
              .function = run});
}

// Every value of the outputs and then of the inputs, after each of two calls. The workspace starts
// as NaN and ends at a guard page.
inline std::vector<double> results_of(const Graph& graph, uint64_t seed = 0) {
  Random random(seed);
  std::vector<Array> arrays;
  std::vector<Tensor> constants;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  outputs.reserve(graph.outputs.size());
  for (const Value value : graph.outputs)
    outputs.push_back(arrays.emplace_back(graph[value].spec.dtype, graph[value].spec.shape));
  for (const Value value : graph.inputs) {
    const DType type = graph[value].spec.dtype;
    const Array& array = arrays.emplace_back(type, graph[value].spec.shape).fill([&](int64_t i) {
      return type == DType::int64 ? static_cast<double>(i + 1) : random.real(-2, 2);
    });
    (graph[value].stage == Stage::call ? inputs : constants).push_back(array);
  }
  const graph::Program program(graph, constants);
  const Array workspace(DType::uint8, {static_cast<int64_t>(program.workspace_size())});
  std::vector<double> all;
  for (int call = 0; call < 2; ++call) {
    workspace.reset(std::byte{0xff});
    program(inputs, outputs,
            {.workspace = {static_cast<std::byte*>(workspace.data), program.workspace_size()}});
    for (const Array& array : arrays) {
      for (int64_t i = 0; array.dtype == DType::fp32 && i < array.elements(); ++i)
        all.push_back(array.get(i));
    }
  }
  return all;
}

inline testing::AssertionResult are_near(const std::vector<double>& got,
                                         const std::vector<double>& expected) {
  if (got.size() != expected.size()) return testing::AssertionFailure() << "sizes differ";
  for (size_t i = 0; i < got.size(); ++i) {
    if (!(std::abs(got[i] - expected[i]) <= 1e-4 * (1 + std::abs(expected[i]))))
      return testing::AssertionFailure() << got[i] << " for " << expected[i] << " at " << i;
  }
  return testing::AssertionSuccess();
}

}  // namespace latentops::test
