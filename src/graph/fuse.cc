// Replaces the matches of operators' patterns, where that cannot change a result.
#include <limits>
#include <optional>

#include "graph/choose.h"
#include "graph/match.h"
#include "graph/values.h"
#include "latentops/graph_passes.h"

namespace latentops::graph {
namespace {

constexpr int kNoNode = std::numeric_limits<int>::max();  // after every position

// Why a match stays as it is.
struct Obstacle {
  std::string reason;
};

// One match as a node. Construction throws Obstacle, or the operator's Error.
class Fusion {
 public:
  Fusion(const Editor& editor, const Operator& op, const Match& match)
      : editor_(editor), graph_(editor.graph()), flow_(editor.flow()) {
    // A view does no work, so it stays for any other reader.
    std::ranges::copy_if(match.nodes, std::back_inserter(replaced),
                         [&](int at) { return !graph_.nodes[at].is_view(); });
    if (replaced.empty()) throw Obstacle{"its steps are all views"};
    std::ranges::sort(replaced);
    build(op, match);
    check_readers();
    check_writes();
    place = fits_at(replaced.back()) ? replaced.back() : replaced.front();
    if (!fits_at(place)) throw Obstacle{"a result is read before all of its inputs are made"};
  }

  Node node;
  std::vector<int> replaced;
  int place = 0;

 private:
  void build(const Operator& op, const Match& match) {
    std::vector<Operand> operands = default_operands(op);
    std::vector<Value> results;
    for (size_t i = 0; i < op.arguments.size(); ++i) {
      const auto found = match.names.find(op.arguments[i].name);
      if (found == match.names.end()) continue;
      if (i < operands.size()) operands[i] = found->second;
      if (i >= operands.size()) results.push_back(std::get<Value>(found->second));
    }
    auto [described, specs] = graph_.describe(op, std::move(operands));
    const auto spec_of = [&](Value value) { return graph_[value].spec; };
    if (!std::ranges::equal(specs, results, is_same, {}, spec_of))
      throw Obstacle{"its results would have another type or shape"};
    node = std::move(described);
    node.results = std::move(results);
    node.label = graph_.nodes[replaced.front()].label;
    node.is_replacement = true;
  }

  void check_readers() const {
    for (const int at : replaced) {
      const Node& step = graph_.nodes[at];
      for (const Value value : step.results) {
        const bool is_kept = contains(node.results, value);
        if (is_kept && !step.viewed.empty()) throw Obstacle{"a result may be a view"};
        if (is_kept) continue;
        if (flow_.is_output(value))
          throw Obstacle{text("the result of ", step.name, " is returned")};
        if (const int reader = first_other(editor_.readers(value)); reader != kNoNode)
          throw Obstacle{text("the result of ", step.name,
                              " has another reader: ", graph_.nodes[reader].name)};
      }
      for (const Value value : step.written) {
        if (!contains(node.written, value))
          throw Obstacle{text(step.name, " writes a value that the operator does not")};
      }
    }
  }

  // The first of `positions`, from `start` on, that is not one of the match's steps.
  int first_other(const Positions& positions, int start = 0) const {
    const auto found = std::find_if(positions.lower_bound(start), positions.end(),
                                    [&](int at) { return !contains(replaced, at); });
    return found == positions.end() ? kNoNode : *found;
  }

  void check_writes() const {
    std::vector<Value> touched = node.tensors();
    for (const Value written : node.written) {
      const auto is_kin = [&](Value value) { return flow_.family(value) == flow_.family(written); };
      if (std::ranges::count_if(touched, is_kin) > std::ranges::count_if(node.written, is_kin) ||
          std::ranges::count(node.written, written) > 1)
        throw Obstacle{"it would write memory that it also uses otherwise"};
    }
    touched.insert(touched.end(), node.results.begin(), node.results.end());
    int writer = kNoNode;
    int reader = kNoNode;
    for (const Value value : touched)
      writer = std::min(writer, first_other(editor_.writers_of_memory(value), replaced.front()));
    for (const Value value : node.written)
      reader = std::min(reader, first_other(editor_.users_of_memory(value), replaced.front()));
    const int first = std::min(writer, reader);
    if (first > replaced.back()) return;
    throw Obstacle{text(graph_.nodes[first].name,
                        first == writer ? " writes one of its values" : " reads what it writes",
                        " between its steps")};
  }

  bool fits_at(int at) const {
    const auto is_ready = [&](Value value) {
      return editor_.producer(value) < at && !contains(replaced, editor_.producer(value));
    };
    const auto is_in_time = [&](Value value) { return first_other(editor_.readers(value)) > at; };
    return std::ranges::all_of(node.tensors(), is_ready) &&
           std::ranges::all_of(node.results, is_in_time);
  }

  const Editor& editor_;
  const Graph& graph_;
  const Flow& flow_;
};

// Applies one pattern. Each fusion is made as soon as it is found, so the next is checked against
// the graph as it then is, even where the steps of the two interleave.
class Rewriter {
 public:
  Rewriter(Graph& graph, Editor& editor, const Options& options, const Operator& op,
           const std::vector<PatternStep>& steps)
      : graph_(graph), editor_(editor), options_(options), op_(op), steps_(steps) {}

  // Sweeps until nothing changes, and returns what was left alone. A fusion may clear the way for
  // an earlier match or a later one, so the sweeps alternate in direction: a chain of matches that
  // each wait for the next then takes one sweep, and not one for each.
  std::vector<NearMiss> run() {
    bool is_backward = false;
    while (sweep(is_backward)) is_backward = !is_backward;
    if (is_backward) std::ranges::reverse(misses_);
    return std::move(misses_);
  }

 private:
  bool sweep(bool is_backward) {
    misses_.clear();
    Matcher matcher(editor_, steps_);
    std::vector<int> starts = matcher.starts();
    if (is_backward) std::ranges::reverse(starts);
    bool has_changed = false;
    for (const int at : starts) {
      std::optional<Fusion> fusion = first_that_holds(matcher.from(at));
      if (!fusion) continue;
      editor_.replace(fusion->replaced, fusion->place, std::move(fusion->node));
      has_changed = true;
    }
    return has_changed;
  }

  std::optional<Fusion> first_that_holds(const std::vector<Match>& matches) {
    std::string reason;
    for (const Match& match : matches) {
      if (!match.missing.empty()) {
        if (match.nodes.size() > match.missing.size())
          reason = text("no ", steps_[match.missing[0]].name, " fits the other steps");
        break;
      }
      try {
        Fusion fusion(editor_, op_, match);
        reason =
            ask_operator(graph_, fusion.node, editor_.producer(source_of(fusion.node)), options_);
        if (reason.empty()) return fusion;
      } catch (const Obstacle& obstacle) {
        reason = obstacle.reason;
      } catch (const Error& error) {
        reason = error.what();
      }
    }
    if (!reason.empty())
      misses_.push_back({op_.name, editor_.graph().nodes[matches[0].nodes.back()].label, reason});
    return std::nullopt;
  }

  Graph& graph_;
  Editor& editor_;
  const Options& options_;
  const Operator& op_;
  const std::vector<PatternStep>& steps_;
  std::vector<NearMiss> misses_;  // of the latest sweep
};

}  // namespace

void fuse(Graph& graph, const Options& options, Report& report) {
  std::vector<std::pair<const Operator*, std::vector<PatternStep>>> patterns;
  for (const Operator* op : list_operators()) {
    for (const std::string& pattern : op->patterns)
      patterns.emplace_back(op, parse_pattern(*op, pattern));
  }
  std::ranges::stable_sort(patterns, std::greater{},
                           [](const auto& each) { return each.second.size(); });
  Editor editor(graph);
  for (const auto& [op, steps] : patterns)
    std::ranges::move(Rewriter(graph, editor, options, *op, steps).run(),
                      std::back_inserter(report.near_misses));
  editor.finish();
}

}  // namespace latentops::graph
