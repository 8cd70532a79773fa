#include "graph/match.h"

#include <charconv>
#include <numeric>

#include "graph/values.h"

namespace latentops::graph {
namespace {

// From one node. Only a pattern whose steps are not joined by values needs many.
constexpr int kMostTries = 1 << 16;

// 2 is 2.0.
Operand comparable(const Operand& operand) {
  const auto* integer = std::get_if<int64_t>(&operand);
  return integer != nullptr ? Operand(static_cast<double>(*integer)) : operand;
}

Operand literal(const std::string& word) {
  if (word[0] == '\'') return word.substr(1, word.size() - 2);
  double number = 0;
  std::from_chars(word.data(), word.data() + word.size(), number);
  return number;
}

// `head` and `tail` are the first and the last columns.
bool has_name(const Graph& graph, const Node& node, const std::string& name) {
  if (name != "head" && name != "tail") return node.name == name && !node.is_view();
  if (node.kind != Kind::slice) return false;
  const Dims& shape = graph[source_of(node)].spec.shape;
  return integer_at(node, 1) == shape.rank() - 1 &&
         (name == "head" ? integer_at(node, 2) == 0 : integer_at(node, 3) == shape[-1]);
}

// An operator's arguments that the step leaves out must have their defaults.
bool bind_names(Match& match, const PatternStep& step, const Node& node,
                const std::vector<Operand>& operands) {
  const size_t given = step.arguments.size();
  if (given > operands.size() || step.results.size() > node.results.size()) return false;
  if (node.kind == Kind::host && given < operands.size()) return false;
  const std::vector<Operand> defaults = node.op != nullptr ? default_operands(*node.op) : operands;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Operand expected =
        i >= given ? defaults[i]
        : is_literal(step.arguments[i])
            ? literal(step.arguments[i])
            : match.names.try_emplace(step.arguments[i], operands[i]).first->second;
    if (comparable(expected) != comparable(operands[i])) return false;
  }
  for (size_t i = 0; i < step.results.size(); ++i) match.names[step.results[i]] = node.results[i];
  return true;
}

}  // namespace

std::vector<Match> Matcher::from(int node) {
  best_.clear();
  tries_left_ = kMostTries;
  extend({}, node);
  return std::move(best_);
}

// The readers of the next step's least read value, or else every node.
std::vector<int> Matcher::candidates(const Match& match) const {
  const std::vector<int>* fewest = nullptr;
  for (const std::string& name : steps_[match.nodes.size()].arguments) {
    const auto found = match.names.find(name);
    if (found == match.names.end() || !std::holds_alternative<Value>(found->second)) continue;
    const std::vector<int>& readers = flow_.readers(std::get<Value>(found->second));
    if (fewest == nullptr || readers.size() < fewest->size()) fewest = &readers;
  }
  if (fewest != nullptr) return *fewest;
  std::vector<int> all(graph_.nodes.size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

void Matcher::extend(const Match& match, int at) {
  const PatternStep& step = steps_[match.nodes.size()];
  const Node& node = graph_.nodes[at];
  if (!has_name(graph_, node, step.name) || node.has_effects || contains(match.nodes, at)) return;
  std::vector<Operand> operands = node.operands;
  const bool commutes = operands.size() == 2 && (node.name == "add" || node.name == "mul");
  for (int order = 0; order < (commutes ? 2 : 1) && tries_left_-- > 0; ++order) {
    if (order == 1) std::swap(operands[0], operands[1]);
    Match longer = match;
    if (!bind_names(longer, step, node, operands)) continue;
    longer.nodes.push_back(at);
    const bool is_whole = longer.nodes.size() == steps_.size();
    if (!best_.empty() && best_[0].nodes.size() < longer.nodes.size()) best_.clear();
    if (best_.empty() || is_whole) best_.push_back(longer);
    if (is_whole) continue;
    for (const int next : candidates(longer)) extend(longer, next);
  }
}

}  // namespace latentops::graph
