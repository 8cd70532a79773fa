// Replaces the matches of operators' patterns, where that cannot change a result.
#include <optional>

#include "graph/match.h"
#include "graph/values.h"
#include "latentops/graph_passes.h"

namespace latentops::graph {
namespace {

// Why a match stays as it is.
struct Obstacle {
  std::string reason;
};

// One match as a node. Construction throws Obstacle, or the operator's Error.
class Fusion {
 public:
  Fusion(const Graph& graph, const Flow& flow, const Operator& op, const Match& match)
      : graph_(graph), flow_(flow) {
    // A view does no work, so it stays for any other reader.
    std::ranges::copy_if(match.nodes, std::back_inserter(replaced),
                         [&](int at) { return !graph.nodes[at].is_view(); });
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
        for (const int reader : flow_.readers(value)) {
          if (contains(replaced, reader)) continue;
          throw Obstacle{text("the result of ", step.name,
                              " has another reader: ", graph_.nodes[reader].name)};
        }
      }
      for (const Value value : step.written) {
        if (!contains(node.written, value))
          throw Obstacle{text(step.name, " writes a value that the operator does not")};
      }
    }
  }

  bool meets(const std::vector<Value>& some, const std::vector<Value>& others) const {
    return std::ranges::any_of(some, [&](Value a) {
      return std::ranges::any_of(others, [&](Value b) { return flow_.may_share(a, b); });
    });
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
    for (int at = replaced.front(); at < replaced.back(); ++at) {
      const Node& other = graph_.nodes[at];
      if (other.is_view() || !other.reads_data || contains(replaced, at)) continue;
      if (meets(other.written, touched))
        throw Obstacle{text(other.name, " writes one of its values between its steps")};
      if (meets(other.tensors(), node.written))
        throw Obstacle{text(other.name, " reads what it writes between its steps")};
    }
  }

  bool fits_at(int at) const {
    const auto is_ready = [&](Value value) {
      return flow_.producer(value) < at && !contains(replaced, flow_.producer(value));
    };
    const auto is_in_time = [&](Value value) {
      return std::ranges::all_of(flow_.readers(value), [&](int reader) {
        return reader > at || contains(replaced, reader);
      });
    };
    return std::ranges::all_of(node.tensors(), is_ready) &&
           std::ranges::all_of(node.results, is_in_time);
  }

  const Graph& graph_;
  const Flow& flow_;
};

// One look at the whole graph for one pattern. The fusions that it makes lie apart, so that none
// upsets the checks of another.
class Sweep {
 public:
  Sweep(Graph& graph, const Operator& op, const std::vector<PatternStep>& steps)
      : graph_(graph), flow_(graph), op_(op), steps_(steps) {}

  bool run() {
    Matcher matcher(graph_, flow_, steps_);
    std::vector<Fusion> fusions;
    for (int at = 0; at < std::ssize(graph_.nodes); ++at) {
      std::optional<Fusion> fusion = first_that_holds(matcher.from(at));
      if (fusion && (fusions.empty() || fusions.back().replaced.back() < fusion->replaced.front()))
        fusions.push_back(std::move(*fusion));
    }
    for (Fusion& fusion : fusions) {
      for (const int at : fusion.replaced) graph_.nodes[at] = {};
      graph_.nodes[fusion.place] = std::move(fusion.node);
    }
    std::erase_if(graph_.nodes, [](const Node& node) {
      return node.operands.empty() && node.results.empty() && !node.has_effects;
    });
    return !fusions.empty();
  }

  std::vector<NearMiss> misses;

 private:
  std::optional<Fusion> first_that_holds(const std::vector<Match>& matches) {
    std::string reason;
    for (const Match& match : matches) {
      if (match.nodes.size() < steps_.size()) {
        if (2 * match.nodes.size() > steps_.size())
          reason = text("no ", steps_[match.nodes.size()].name, " fits the other steps");
        break;
      }
      try {
        return Fusion(graph_, flow_, op_, match);
      } catch (const Obstacle& obstacle) {
        reason = obstacle.reason;
      } catch (const Error& error) {
        reason = error.what();
      }
    }
    if (!reason.empty())
      misses.push_back({op_.name, graph_.nodes[matches[0].nodes.back()].label, reason});
    return std::nullopt;
  }

  Graph& graph_;
  Flow flow_;
  const Operator& op_;
  const std::vector<PatternStep>& steps_;
};

}  // namespace

void fuse(Graph& graph, const Options& /*options*/, Report& report) {
  std::vector<std::pair<const Operator*, std::vector<PatternStep>>> patterns;
  for (const Operator* op : list_operators()) {
    for (const std::string& pattern : op->patterns)
      patterns.emplace_back(op, parse_pattern(*op, pattern));
  }
  std::ranges::stable_sort(patterns, std::greater{},
                           [](const auto& each) { return each.second.size(); });
  for (const auto& [op, steps] : patterns) {
    for (bool has_changed = true; has_changed;) {
      Sweep sweep(graph, *op, steps);
      has_changed = sweep.run();
      if (!has_changed) std::ranges::move(sweep.misses, std::back_inserter(report.near_misses));
    }
  }
}

}  // namespace latentops::graph
