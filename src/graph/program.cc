// A whole graph, for callers that have no framework.
#include <mutex>
#include <optional>

#include "core/arena.h"
#include "core/overlap.h"
#include "graph/values.h"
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

}  // namespace

class Program::Steps {
 public:
  Steps(Graph given, std::span<const Tensor> constants, const Context& context, Allocator allocate)
      : graph_(std::move(given)), known_(graph_.values.size()), size_(graph_.arena_size) {
    graph_.validate();
    check_graph();
    if (!allocate && graph_.device.type == DeviceType::cpu) allocate = allocate_pages;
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
      for (size_t i = step.first; i < step.end; ++i) find_memory(graph_.nodes[i], allocate);
      if (graph_.nodes[at].stage == Stage::call) steps_.push_back(step);
      if (graph_.nodes[at].stage != Stage::call) take(step, known_, {}, context);
    }
  }

  size_t workspace_size() const { return size_ + Arena::kAlignment; }

  void run(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
           const Context& context) {
    std::vector<Tensor> tensors = with_callers(inputs, outputs, context);
    std::shared_ptr<std::byte> owned = context.workspace.data() == nullptr ? borrow() : nullptr;
    Arena workspace(owned ? std::span(owned.get(), workspace_size()) : context.workspace);
    std::byte* const arena = workspace.take(0);
    for (const auto& [value, offset] : places_)
      tensors[number_of(value)] = dense_tensor(graph_, value, arena + offset);
    for (const Step& step : steps_) take(step, tensors, {arena, graph_.arena_size}, context);
    const std::scoped_lock lock(mutex_);
    if (owned) spare_.push_back(std::move(owned));
  }

 private:
  struct Step {
    size_t first;
    size_t end;
    std::optional<Run> run{};
  };

  void check_graph() const {
    for (const Node& node : graph_.nodes) {
      if (node.kind == Kind::host && !node.function)
        refuse(ErrorKind::value, "[graph] nodes", "a function for each host step",
               "none for " + in_quotes(node.name));
    }
    const Flow flow(graph_);
    for (const Value value : graph_.outputs) {
      require(flow.producer(value) >= 0 && !graph_.nodes[flow.producer(value)].is_view() &&
                  std::ranges::count(graph_.outputs, value) == 1,
              "[graph] outputs", "results of operators or host steps, each once",
              "an input, a view or a repeat");
    }
  }

  void find_memory(const Node& node, const Allocator& allocate) {
    for (const Value value : node.results) {
      if (node.is_view() || contains(graph_.outputs, value)) continue;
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
    const auto is_apart = [&](const Tensor& tensor) {
      return std::ranges::all_of(tensors, [&](const Tensor& other) {
        return !other || overlap(tensor, other) == Overlap::no;
      });
    };
    for (size_t i = 0; i < inputs.size(); ++i) {
      check_given("inputs", i, inputs[i], dense_tensor(graph_, inputs_[i]));
      tensors[number_of(inputs_[i])] = inputs[i];
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Tensor& output = outputs[i];
      check_given("outputs", i, output, dense_tensor(graph_, graph_.outputs[i]));
      if (output.read_only || (output.elements() > 0 && !is_dense(output)) || !is_apart(output))
        refuse(ErrorKind::value, text("[graph] outputs[", i, "]"),
               "a dense, writable tensor that overlaps no other", "another");
      tensors[number_of(graph_.outputs[i])] = output;
    }
    require(is_apart(Tensor(workspace.data(), DType::int8, {std::ssize(workspace)})),
            "[graph] workspace", "no byte shared with a tensor", "an overlap");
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

  std::shared_ptr<std::byte> borrow() {
    const std::scoped_lock lock(mutex_);
    if (spare_.empty()) return allocate_pages(workspace_size());
    std::shared_ptr<std::byte> memory = std::move(spare_.back());
    spare_.pop_back();
    return memory;
  }

  Graph graph_;
  std::vector<Value> inputs_;
  std::vector<Tensor> known_;  // by value: the constants, and what was folded
  std::vector<std::shared_ptr<std::byte>> folded_;
  std::vector<std::pair<Value, size_t>> places_;  // in the workspace, which starts with the arena
  size_t size_;
  std::vector<Step> steps_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<std::byte>> spare_;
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
