// A whole graph, for callers that have no framework.
#include <optional>

#include "core/arena.h"
#include "core/overlap.h"
#include "graph/spares.h"
#include "graph/values.h"
#include "graph/workspace.h"
#include "latentops/graph_program.h"
#include "latentops/loops.h"

namespace latentops::graph {
namespace {

void check_count(std::string_view name, size_t given, size_t expected) {
  if (given != expected)
    refuse(ErrorKind::value, text("[graph] ", name), text(expected, " tensors"), text(given));
}

void check_given(std::string_view name, size_t position, const Tensor& tensor, const Tensor& like) {
  check_like(name, position, tensor, like);
  if (!extent_of(tensor) || (tensor.data == nullptr && tensor.elements() > 0))
    refuse(ErrorKind::value, text("[graph] ", name, "[", position, "]"),
           "a tensor with data, of at most 2^56 bytes", "another");
}

[[noreturn]] void refuse_output(size_t position) {
  refuse(ErrorKind::value, text("[graph] outputs[", position, "]"),
         "a dense, writable tensor that overlaps no other", "another");
}

// Refuses an output that shares a byte with another, or with one of `others`. Outputs are dense, so
// in the order of their addresses only neighbours can meet, and a search finds those within another
// tensor's extent.
void check_apart(std::span<const Tensor> outputs, std::span<const Tensor> others) {
  struct Output {
    Extent extent;
    size_t position;
  };
  std::vector<Output> sorted;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Extent extent = extent_of(outputs[i]).value_or(Extent{});
    if (!extent.empty()) sorted.push_back({extent, i});
  }
  std::ranges::sort(sorted, {}, [](const Output& each) { return each.extent.begin; });
  for (size_t i = 1; i < sorted.size(); ++i) {
    if (sorted[i].extent.meets(sorted[i - 1].extent))
      refuse_output(std::max(sorted[i].position, sorted[i - 1].position));
  }
  for (const Tensor& other : others) {
    if (!other) continue;
    const Extent extent = extent_of(other).value_or(Extent{});
    auto output = std::ranges::upper_bound(sorted, extent.begin, {},
                                           [](const Output& each) { return each.extent.end; });
    for (; output != sorted.end() && output->extent.meets(extent); ++output) {
      if (overlap(outputs[output->position], other) != Overlap::no) refuse_output(output->position);
    }
  }
}

}  // namespace

class Program::Steps {
 public:
  Steps(Graph given, std::span<const Tensor> constants, const Context& context, Allocator allocate)
      : graph_(std::move(given)), known_(graph_.values.size()), size_(graph_.arena_size) {
    graph_.validate();
    const Flow flow(graph_);
    check_graph(flow);
    if (!allocate && graph_.device.type == DeviceType::cpu)
      allocate = [](size_t bytes) { return allocate_for("graph", "folded values", bytes); };
    std::vector<Value> fixed;
    for (const Value value : graph_.inputs)
      (graph_[value].stage == Stage::call ? inputs_ : fixed).push_back(value);
    check_count("constants", constants.size(), fixed.size());
    for (size_t i = 0; i < fixed.size(); ++i) {
      check_given("constants", i, constants[i], dense_tensor(graph_, fixed[i]));
      known_[number_of(fixed[i])] = constants[i];
    }
    for (size_t at = 0; at < graph_.nodes.size(); at = end_of_run(graph_, at)) {
      Step step{at, end_of_run(graph_, at)};
      if (graph_.nodes[at].op != nullptr) step.run.emplace(graph_, at);
      for (size_t i = step.first; i < step.end; ++i) find_memory(graph_.nodes[i], flow, allocate);
      if (graph_.nodes[at].stage == Stage::call) steps_.push_back(step);
      if (graph_.nodes[at].stage != Stage::call) take(step, known_, {}, context);
    }
  }

  size_t workspace_size() const { return size_ + Arena::kAlignment; }

  void run(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
           const Context& context) {
    std::vector<Tensor> tensors = with_callers(inputs, outputs, context);
    const auto owned = workspaces_.borrow();
    std::span<std::byte> memory = context.workspace;
    if (memory.data() == nullptr) {
      if (*owned == nullptr) *owned = allocate_pages(workspace_size());
      memory = {owned->get(), workspace_size()};
    }
    std::byte* const arena = Arena(memory).take(0);
    for (const auto& [value, offset] : places_)
      tensors[number_of(value)] = dense_tensor(graph_, value, arena + offset);
    for (const Step& step : steps_) take(step, tensors, {arena, graph_.arena_size}, context);
  }

 private:
  struct Step {
    size_t first;
    size_t end;
    std::optional<Run> run{};
  };

  void check_graph(const Flow& flow) const {
    for (const Node& node : graph_.nodes) {
      if (node.kind == Kind::host && !node.function)
        refuse(ErrorKind::value, "[graph] nodes", "a function for each host step",
               "none for " + in_quotes(node.name));
    }
    std::vector<int> times(graph_.values.size());
    for (const Value value : graph_.outputs) {
      require(flow.producer(value) >= 0 && !graph_.nodes[flow.producer(value)].is_view() &&
                  ++times[number_of(value)] == 1,
              "[graph] outputs", "results of operators or host steps, each once",
              "an input, a view or a repeat");
    }
  }

  void find_memory(const Node& node, const Flow& flow, const Allocator& allocate) {
    for (const Value value : node.results) {
      if (node.is_view() || flow.is_output(value)) continue;
      const size_t bytes = bytes_of(graph_[value].spec);
      if (node.stage != Stage::call) {
        require(allocate != nullptr, "[graph] allocate", "a function, to fold on a GPU", "none");
        known_[number_of(value)] =
            dense_tensor(graph_, value, folded_.emplace_back(allocate(bytes)).get());
      } else if (graph_[value].offset >= 0) {
        places_.emplace_back(value, graph_[value].offset);
      } else {
        require(size_ <= kMaxSpan, "[graph] values", "at most 2^56 bytes in all", "more");
        places_.emplace_back(value, std::exchange(size_, size_ + bytes));
      }
    }
  }

  std::vector<Tensor> with_callers(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                                   const Context& context) const {
    check_count("inputs", inputs.size(), inputs_.size());
    check_count("outputs", outputs.size(), graph_.outputs.size());
    const std::span<std::byte> workspace = context.workspace;
    if ((workspace.data() != nullptr || graph_.device.type != DeviceType::cpu) &&
        workspace.size() < workspace_size())
      refuse(ErrorKind::value, "[graph] workspace", text("at least ", workspace_size(), " bytes"),
             text(workspace.size()));
    std::vector<Tensor> tensors = known_;
    for (size_t i = 0; i < inputs.size(); ++i) {
      check_given("inputs", i, inputs[i], dense_tensor(graph_, inputs_[i]));
      tensors[number_of(inputs_[i])] = inputs[i];
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Tensor& output = outputs[i];
      check_given("outputs", i, output, dense_tensor(graph_, graph_.outputs[i]));
      if (output.read_only || (output.elements() > 0 && !is_dense(output))) refuse_output(i);
    }
    check_apart(outputs, tensors);
    for (size_t i = 0; i < outputs.size(); ++i) tensors[number_of(graph_.outputs[i])] = outputs[i];
    const Tensor bytes(workspace.data(), DType::int8, {std::ssize(workspace)});
    const auto is_apart = [&](const Tensor& other) {
      return !other || overlap(bytes, other) == Overlap::no;
    };
    require(workspace.empty() || std::ranges::all_of(tensors, is_apart), "[graph] workspace",
            "no byte shared with a tensor", "an overlap");
    return tensors;
  }

  void take(const Step& step, std::vector<Tensor>& tensors, std::span<std::byte> arena,
            Context context) const {
    context.workspace = {};
    std::vector<Tensor> given;
    const auto gather = [&](const std::vector<Value>& values) {
      for (const Value value : values) given.push_back(tensors[number_of(value)]);
      return given.size();
    };
    if (step.run) {
      gather(step.run->inputs());
      gather(step.run->results());
      (*step.run)(given, arena, context);
    }
    for (const Node& node : std::span(graph_.nodes).subspan(step.first, step.end - step.first)) {
      if (node.is_view())
        tensors[number_of(node.results[0])] =
            view_of(graph_, node, tensors[number_of(source_of(node))]);
      if (node.kind != Kind::host) continue;
      const size_t operands = gather(node.tensors());
      gather(node.results);
      node.function(std::span(given).first(operands), std::span(given).subspan(operands), context);
    }
  }

  Graph graph_;
  std::vector<Value> inputs_;
  std::vector<Tensor> known_;  // by value: the constants, and what was folded
  std::vector<std::shared_ptr<std::byte>> folded_;
  std::vector<std::pair<Value, size_t>> places_;  // in the workspace, which starts with the arena
  size_t size_;
  std::vector<Step> steps_;
  Spares<std::shared_ptr<std::byte>> workspaces_;  // for the calls that bring none
};

Program::Program(Graph graph, std::span<const Tensor> constants, const Context& context,
                 const Allocator& allocate)
    : steps_(std::make_shared<Steps>(std::move(graph), constants, context, allocate)) {}

size_t Program::workspace_size() const { return steps_->workspace_size(); }

void Program::operator()(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                         const Context& context) const {
  steps_->run(inputs, outputs, context);
}

}  // namespace latentops::graph
