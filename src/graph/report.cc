// A report in words, and a graph as a drawing.
#include <array>
#include <cstdio>

#include "graph/values.h"
#include "latentops/graph_passes.h"

namespace latentops::graph {
namespace {

std::string in_units(size_t bytes) {
  const bool is_large = bytes >= 1 << 20;
  std::array<char, 32> digits{};
  std::snprintf(digits.data(), digits.size(), is_large ? "%.1f MiB" : "%.1f KiB",
                static_cast<double>(bytes) / (is_large ? 1 << 20 : 1 << 10));
  return digits.data();
}

// Inside Graphviz's quotes.
std::string escaped(std::string_view words) {
  std::string result;
  for (const char letter : words) {
    if (letter == '"' || letter == '\\') result += '\\';
    if (letter == '&') result += "&amp;";
    if (letter != '&') result += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
  }
  return result;
}

std::string style_of(const Node& node) {
  if (node.is_view()) return "shape=plaintext";
  const char* fill = node.kind == Kind::operation ? "palegreen" : "gray92";
  return text("fillcolor=", fill, ", style=\"filled", node.stage == Stage::call ? "" : ",dashed",
              "\"");
}

}  // namespace

std::string to_text(const Report& report) {
  std::string words = report.replaced.empty() ? "Replaced: nothing\n" : "Replaced:\n";
  for (const auto& [name, count] : report.replaced) words += text("  ", count, " x ", name, "\n");
  std::map<std::pair<std::string, std::string>, std::vector<std::string>> places;
  for (const NearMiss& miss : report.near_misses)
    places[{miss.op, miss.reason}].push_back(miss.where);
  if (!places.empty()) words += "Not replaced:\n";
  for (const auto& [what, where] : places) {
    words += text("  ", where.size(), " x ", what.first, ": ", what.second);
    words +=
        where[0].empty() ? "\n" : text(where.size() > 1 ? " (first at " : " (at ", where[0], ")\n");
  }
  return words + text("Transposes cancelled: ", report.transposes_cancelled,
                      "\nSteps folded: ", report.folded,
                      "\nOperators in a call: ", report.operators,
                      ", in native calls: ", report.native_calls,
                      "\nMemory for their results (no comparison with the host's): ",
                      in_units(report.bytes_before), " each on its own, ",
                      in_units(report.bytes_after), " as planned");
}

std::string to_graphviz(const Graph& graph) {
  const Flow flow(graph);
  std::string dot = "digraph {\n  node [shape=box];\n";
  const auto edge = [&](Value value, const std::string& to) {
    const TensorSpec& spec = graph[value].spec;
    const int producer = flow.producer(value);
    dot += text("  ", producer < 0 ? text("in", number_of(value)) : text("n", producer), " -> ", to,
                " [label=\"", spec.dtype == DType::none ? "" : text(spec.dtype, " ", spec.shape),
                "\"];\n");
  };
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    const Value value = graph.inputs[i];
    if (flow.readers(value).empty() && !flow.is_output(value)) continue;
    dot += text("  in", number_of(value), " [shape=oval, label=\"",
                graph[value].stage == Stage::call ? "input " : "constant ", i, "\"];\n");
  }
  for (size_t at = 0; at < graph.nodes.size(); ++at) {
    const Node& node = graph.nodes[at];
    dot += text("  n", at, " [", style_of(node), ", label=\"", escaped(node.name),
                node.label.empty() ? "" : "\\n", escaped(node.label), "\"];\n");
    for (const Value value : node.tensors()) edge(value, text("n", at));
  }
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    dot += text("  out", i, " [shape=oval, label=\"output ", i, "\"];\n");
    edge(graph.outputs[i], text("out", i));
  }
  return dot + "}\n";
}

}  // namespace latentops::graph
