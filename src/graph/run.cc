// Operators that are checked once and then replayed.
#include <map>

#include "core/arena.h"
#include "core/interrupt.h"
#include "core/operator.h"
#include "core/overlap.h"
#include "graph/spares.h"
#include "graph/values.h"
#include "graph/workspace.h"
#include "latentops/graph_program.h"
#include "latentops/loops.h"

namespace latentops::graph {
namespace {

constexpr int kArena = -1;

// Where a value lies at each call.
struct Place {
  int base = kArena;      // or one of the call's tensors
  bool is_whole = false;  // that tensor as it comes
  int64_t offset = 0;     // in bytes
  Tensor layout{};
};

struct Step {
  const Operator* op;
  std::vector<std::byte> args;                      // its argument struct, with the options set
  std::vector<std::pair<size_t, Place>> tensors{};  // by position in the schema
};

struct Access {
  Extent extent;
  bool is_written;
};

// What the checks have found, and the layouts for which that holds. It is empty before the first.
struct Checked {
  std::vector<Tensor> layouts;
  bool reference = false;
  std::vector<std::pair<const Operator*, const Kernel*>> kernels;
  std::vector<Access> accesses;  // for lie_apart, so that a call need not allocate
};

}  // namespace

class Run::Replay {
 public:
  Replay(const Graph& graph, size_t first) : device_(graph.device), arena_size_(graph.arena_size) {
    const auto nodes = std::span(graph.nodes).subspan(first, end_of_run(graph, first) - first);
    const std::map<Value, Place> places = find_places(graph, nodes);
    for (const Node& node : nodes) {
      if (node.is_view()) continue;
      Call call = call_of(graph, *node.op, node.operands);
      Step& step = steps_.emplace_back(
          Step{node.op, {call.bytes(), call.bytes() + node.op->defaults.size()}});
      auto result = node.results.begin();
      for (size_t i = 0; i < node.op->arguments.size(); ++i) {
        const Argument& argument = node.op->arguments[i];
        const Value* value = argument.role != Role::output ? std::get_if<Value>(&node.operands[i])
                             : call.wants(argument)        ? &*result++
                                                           : nullptr;
        if (value == nullptr) continue;
        const Place& place = step.tensors.emplace_back(i, places.at(*value)).second;
        if (argument.is_written() && place.base != kArena) is_written_[place.base] = true;
      }
    }
  }

  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay() {
    if (has_used_workspace_) Workspace::free_kept();
  }

  void run(std::span<const Tensor> tensors, std::span<std::byte> arena, Context context) {
    check_tensors(tensors, arena);
    context.workspace = {};
    const auto checked = checked_.borrow();
    if (!holds(*checked, tensors, context) || !lie_apart(tensors, arena, checked->accesses))
      *checked = check(tensors, arena, context);
    Workspace workspace;
    const InterruptCheck check_interrupt;
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (i > 0) check_interrupt();
      const Operator* const op = checked->kernels[i].first;
      const auto* const kernel = checked->kernels[i].second;
      const Call call = bound(steps_[i], *op, tensors, arena);
      naming_errors(*op, [&] {
        CheckedCall ready = prepare_call(*op, *kernel, call.args(), context, device_);
        if (device_.type == DeviceType::cpu) {
          if (ready.workspace_size > 0 && !has_used_workspace_) has_used_workspace_ = true;
          ready.context.workspace = workspace.of_size(ready.workspace_size, op->name);
        }
        launch(ready);
      });
    }
  }

  std::vector<Value> inputs;
  std::vector<Value> results;

 private:
  std::map<Value, Place> find_places(const Graph& graph, std::span<const Node> nodes) {
    std::map<Value, Place> places;
    const auto add_tensor = [&](Value value, bool is_whole) {
      places[value] = {static_cast<int>(likes_.size()), is_whole, 0, dense_tensor(graph, value)};
      likes_.push_back(places[value].layout);
      (is_whole ? inputs : results).push_back(value);
    };
    for (const Node& node : nodes) {
      for (const Value value : node.tensors()) {
        if (!places.contains(value)) add_tensor(value, true);
      }
      for (const Value value : node.results) places[value] = {};
    }
    for (const Node& node : nodes) {
      for (const Value value : node.results) {
        Place& place = places[value];
        if (node.is_view()) {
          place = places[source_of(node)];
          if (node.kind == Kind::slice && dense_tensor(graph, value).elements() > 0)
            place.offset += integer_at(node, 2) * size_of(place.layout.dtype) *
                            place.layout.strides[static_cast<int>(integer_at(node, 1))];
          place.layout = view_of(graph, node, place.layout);
        } else if (graph[value].offset >= 0) {
          place = {.offset = graph[value].offset, .layout = dense_tensor(graph, value)};
          uses_arena_ = true;
        } else {
          add_tensor(value, false);
        }
      }
    }
    is_written_.resize(likes_.size());
    return places;
  }

  void check_tensors(std::span<const Tensor> tensors, std::span<std::byte> arena) const {
    if (tensors.size() != likes_.size())
      refuse(ErrorKind::value, "[graph] tensors", text(likes_.size()), text(tensors.size()));
    for (size_t i = 0; i < tensors.size(); ++i) {
      check_like("tensors", i, tensors[i], likes_[i]);
      if (i >= inputs.size() && tensors[i].elements() > 0 && !is_dense(tensors[i]))
        refuse(ErrorKind::value, text("[graph] tensors[", i, "]"), "a dense result",
               text("strides ", tensors[i].strides));
    }
    const auto address = reinterpret_cast<uintptr_t>(arena.data());
    if (uses_arena_ && (arena.size() < arena_size_ || address % Arena::kAlignment != 0))
      refuse(ErrorKind::value, "[graph] arena", text(arena_size_, " bytes, from a multiple of 64"),
             text(arena.size(), " bytes, with remainder ", address % Arena::kAlignment));
  }

  bool holds(const Checked& checked, std::span<const Tensor> tensors,
             const Context& context) const {
    const auto is_alike = [](const Tensor& now, const Tensor& then) {
      const auto remainder = [](const Tensor& tensor) {
        return reinterpret_cast<uintptr_t>(tensor.data) % size_of(tensor.dtype);
      };
      return now.strides == then.strides && now.read_only == then.read_only &&
             now.data != nullptr && remainder(now) == remainder(then);
    };
    return !checked.kernels.empty() && checked.reference == context.reference &&
           std::ranges::equal(tensors, checked.layouts, is_alike) &&
           std::ranges::all_of(checked.kernels,
                               [](const auto& each) { return each.first->replacement == nullptr; });
  }

  // If not, the operators' own checks say whether they really overlap. Inputs may lie in the arena.
  bool lie_apart(std::span<const Tensor> tensors, std::span<std::byte> arena,
                 std::vector<Access>& accesses) const {
    const auto start = reinterpret_cast<uintptr_t>(arena.data());
    accesses.assign({{{start, start + arena.size()}, false}});
    for (size_t i = 0; i < tensors.size(); ++i)
      accesses.push_back({extent_of(tensors[i]).value_or(Extent{}), is_written_[i]});
    // In the order of their addresses, one meets an earlier one if it begins before that has ended.
    std::ranges::sort(accesses, {}, [](const Access& each) { return each.extent.begin; });
    uintptr_t end_of_any = 0;
    uintptr_t end_of_written = 0;
    for (const auto& [extent, is_written] : accesses) {
      if (extent.empty()) continue;
      if (extent.begin < (is_written ? end_of_any : end_of_written)) return false;
      end_of_any = std::max(end_of_any, extent.end);
      if (is_written) end_of_written = extent.end;
    }
    return true;
  }

  static Call bound(const Step& step, const Operator& op, std::span<const Tensor> tensors,
                    std::span<std::byte> arena) {
    Call call(op, step.args.data());
    for (const auto& [position, place] : step.tensors) {
      auto& tensor = call.field<Tensor>(op.arguments[position]);
      tensor = place.is_whole ? tensors[place.base] : place.layout;
      if (place.is_whole) continue;
      void* const base = place.base == kArena ? arena.data() : tensors[place.base].data;
      tensor.data = base == nullptr ? nullptr : static_cast<std::byte*>(base) + place.offset;
      tensor.read_only = place.base != kArena && tensors[place.base].read_only;
    }
    return call;
  }

  Checked check(std::span<const Tensor> tensors, std::span<std::byte> arena,
                const Context& context) const {
    Checked checked;
    checked.layouts.assign(tensors.begin(), tensors.end());
    checked.reference = context.reference;
    for (const Step& step : steps_) {
      const Operator& op = step.op->latest();
      const Call call = bound(step, op, tensors, arena);
      checked.kernels.emplace_back(
          &op, naming_errors(op, [&] { return &check_call(op, call.args(), context).kernel; }));
    }
    return checked;
  }

  Device device_;
  size_t arena_size_;
  bool uses_arena_ = false;
  std::vector<Tensor> likes_;
  std::vector<bool> is_written_;
  std::vector<Step> steps_;
  Spares<Checked> checked_;  // Each call in progress has its own.
  std::atomic<bool> has_used_workspace_ = false;
};

size_t end_of_run(const Graph& graph, size_t first) {
  const int run = graph.nodes.at(first).run;
  size_t end = first + 1;
  while (run >= 0 && end < graph.nodes.size() && graph.nodes[end].run == run) ++end;
  return end;
}

Run::Run(const Graph& graph, size_t first) {
  require(first < graph.nodes.size() && graph.nodes[first].op != nullptr, "[graph] first",
          "the position of an operator", first);
  replay_ = std::make_shared<Replay>(graph, first);
}

const std::vector<Value>& Run::inputs() const { return replay_->inputs; }
const std::vector<Value>& Run::results() const { return replay_->results; }

void Run::operator()(std::span<const Tensor> tensors, std::span<std::byte> arena,
                     const Context& context) const {
  replay_->run(tensors, arena, context);
}

}  // namespace latentops::graph
