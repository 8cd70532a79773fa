#include "graph/match.h"

#include <charconv>
#include <numeric>

#include "graph/values.h"

namespace latentops::graph {
namespace {

// From one node. Only a pattern whose steps are not joined by values needs many.
constexpr int kMostTries = 1 << 16;
// A step with more candidates than this waits for one that has fewer.
constexpr size_t kFewCandidates = 8;
// If very many nodes could be a step, only this many before a match's first node are tried, and as
// many after it. To try them all for each match would take quadratic time.
constexpr int kNearestCandidates = 64;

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
bool is_slice(const std::string& name) { return name == "head" || name == "tail"; }

std::string node_name_of(const PatternStep& step) {
  return is_slice(step.name) ? "slice" : step.name;
}

bool has_name(const Graph& graph, const Node& node, const std::string& name) {
  if (!is_slice(name)) return node.name == name && !node.is_view();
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
  for (size_t i = 0; i < step.results.size(); ++i) {
    const Operand result = node.results[i];
    if (match.names.try_emplace(step.results[i], result).first->second != result) return false;
  }
  return true;
}

// The tensor that a name stands for so far, or null.
const Value* value_of(const Match& match, const std::string& name) {
  const auto found = match.names.find(name);
  return found == match.names.end() ? nullptr : std::get_if<Value>(&found->second);
}

std::vector<int> nearest(const Positions& all, int at) {
  auto begin = all.lower_bound(at);
  auto end = begin;
  std::ranges::advance(begin, -kNearestCandidates, all.begin());
  std::ranges::advance(end, kNearestCandidates, all.end());
  return {begin, end};
}

}  // namespace

std::vector<int> Matcher::starts() const {
  const Positions& all = editor_.named(node_name_of(steps_[0]));
  return {all.begin(), all.end()};
}

std::vector<Match> Matcher::from(int node) {
  best_.clear();
  tries_left_ = kMostTries;
  Match empty;
  empty.missing.resize(steps_.size());
  std::iota(empty.missing.begin(), empty.missing.end(), 0);
  extend(empty, node);
  return std::move(best_);
}

// The producer of a result of the step, if a step that reads it has been found. Otherwise the nodes
// with the step's name: among the readers of its least read value, or in the whole graph.
std::vector<int> Matcher::candidates(const Match& match, const PatternStep& step) const {
  for (const std::string& result : step.results) {
    const Value* value = value_of(match, result);
    if (value == nullptr) continue;
    const int producer = editor_.producer(*value);
    return producer < 0 ? std::vector<int>{} : std::vector{producer};
  }
  const std::string name = node_name_of(step);
  const Positions* fewest = &editor_.named(name);
  for (const std::string& argument : step.arguments) {
    const Value* value = value_of(match, argument);
    if (value == nullptr) continue;
    const Positions& readers = editor_.readers(*value, name);
    if (readers.size() < fewest->size()) fewest = &readers;
  }
  return nearest(*fewest, match.nodes[0]);
}

// Moves a step to the front of `missing`, and returns its candidates. The pattern's own order is
// kept while that is cheap, so that a near miss names the first step that is lacking.
std::vector<int> Matcher::choose_next_step(Match& match) const {
  auto best = match.missing.begin();
  std::vector<int> fewest = candidates(match, steps_[*best]);
  for (auto other = best + 1; other != match.missing.end() && fewest.size() > kFewCandidates;
       ++other) {
    std::vector<int> found = candidates(match, steps_[*other]);
    if (found.size() >= fewest.size()) continue;
    fewest = std::move(found);
    best = other;
  }
  std::rotate(match.missing.begin(), best, best + 1);
  return fewest;
}

void Matcher::extend(const Match& match, int at) {
  const Graph& graph = editor_.graph();
  const PatternStep& step = steps_[match.missing[0]];
  const Node& node = graph.nodes[at];
  if (!has_name(graph, node, step.name) || node.has_effects || contains(match.nodes, at)) return;
  std::vector<Operand> operands = node.operands;
  const bool commutes = operands.size() == 2 && (node.name == "add" || node.name == "mul");
  for (int order = 0; order < (commutes ? 2 : 1) && tries_left_-- > 0; ++order) {
    if (order == 1) std::swap(operands[0], operands[1]);
    Match longer = match;
    if (!bind_names(longer, step, node, operands)) continue;
    longer.nodes.push_back(at);
    longer.missing.erase(longer.missing.begin());
    const bool is_whole = longer.missing.empty();
    const std::vector<int> next_nodes = is_whole ? std::vector<int>{} : choose_next_step(longer);
    if (!best_.empty() && best_[0].nodes.size() < longer.nodes.size()) best_.clear();
    if (best_.empty() || is_whole) best_.push_back(longer);
    for (const int next : next_nodes) extend(longer, next);
  }
}

}  // namespace latentops::graph
