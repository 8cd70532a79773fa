// Building a graph, and checking it.
#include "latentops/graph.h"

#include <numeric>

#include "core/arguments.h"
#include "core/operator.h"
#include "graph/values.h"

namespace latentops::graph {

const Graph::ValueInfo& Graph::operator[](Value value) const {
  require(number_of(value) < values.size(), "[graph] value", "one of this graph's",
          static_cast<int32_t>(value));
  return values[number_of(value)];
}

Graph::ValueInfo& Graph::operator[](Value value) {
  return const_cast<ValueInfo&>(std::as_const(*this)[value]);
}

Value Graph::add_value(const TensorSpec& spec) {
  require(values.size() < kMaxValues, "[graph] values", "at most 1048576", "more");
  check_size(spec);
  values.push_back({spec});
  return static_cast<Value>(values.size() - 1);
}

Value Graph::input(const TensorSpec& spec, Stage stage) {
  inputs.push_back(add_value(spec));
  values.back().stage = stage;
  return inputs.back();
}

void Graph::output(Value value) {
  static_cast<void>((*this)[value]);
  outputs.push_back(value);
}

std::vector<Value> Graph::append(Node node, const std::vector<TensorSpec>& results) {
  for (const TensorSpec& spec : results) node.results.push_back(add_value(spec));
  return nodes.emplace_back(std::move(node)).results;
}

std::pair<Node, std::vector<TensorSpec>> Graph::describe(const Operator& op,
                                                         std::vector<Operand> operands) const {
  const Call call = call_of(*this, op, operands);
  std::vector<TensorSpec> specs;
  naming_errors(op, [&] {
    const CheckedArguments checked(op, call.args());
    checked.kernel(false);
    for (const TensorSpec& spec : checked.outputs()) {
      if (spec.dtype != DType::none) specs.push_back(spec);
    }
  });
  Node node{.kind = Kind::operation, .name = op.name, .op = &op, .operands = std::move(operands)};
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const auto* value = std::get_if<Value>(&node.operands[i]);
    if (value != nullptr && op.arguments[i].is_written()) node.written.push_back(*value);
  }
  return {std::move(node), std::move(specs)};
}

std::vector<Value> Graph::call(std::string_view op, const NamedOperands& arguments) {
  const Operator& found = find_operator(op);
  std::vector<Operand> operands = default_operands(found);
  for (const auto& [name, operand] : arguments) {
    const auto position = static_cast<size_t>(&found.argument(name) - found.arguments.data());
    require(position < operands.size(), text("[", op, "] ", name),
            "nothing, as the graph makes the outputs", "an operand");
    if (!std::holds_alternative<std::monostate>(operand)) operands[position] = operand;
  }
  auto [node, specs] = describe(found, std::move(operands));
  return append(std::move(node), specs);
}

std::vector<Value> Graph::offer(std::string_view op, const NamedOperands& arguments) {
  std::vector<Value> results = call(op, arguments);
  nodes.back().kind = Kind::offer;
  return results;
}

std::vector<Value> Graph::host(HostStep step) {
  Node node{.name = std::move(step.name),
            .operands = std::move(step.operands),
            .written = std::move(step.written),
            .viewed = std::move(step.viewed),
            .has_effects = step.has_effects,
            .reads_data = step.reads_data,
            .function = std::move(step.function)};
  std::vector<Value> tensors = node.tensors();
  std::ranges::sort(tensors);
  for (const Value value : tensors) static_cast<void>((*this)[value]);
  const auto is_operand = [&](Value value) { return std::ranges::binary_search(tensors, value); };
  require(std::ranges::all_of(node.written, is_operand), "[host] written", "operands", "another");
  require(std::ranges::all_of(node.viewed, is_operand), "[host] viewed", "operands", "another");
  require(!node.function || node.viewed.empty(), "[host] viewed",
          "none, as a function fills its results", "some");
  return append(std::move(node), step.results);
}

Value Graph::permute(Value x, const Dims& axes) {
  TensorSpec spec = (*this)[x].spec;
  const Dims shape = spec.shape;
  std::vector<int64_t> all(shape.rank());
  std::iota(all.begin(), all.end(), 0);
  require(std::ranges::is_permutation(all, axes), "[permute] axes",
          text("each axis of ", shape, " once"), axes);
  for (int axis = 0; axis < shape.rank(); ++axis)
    spec.shape[axis] = shape[static_cast<int>(axes[axis])];
  return nodes.emplace_back(permutation(x, axes, add_value(spec))).results[0];
}

Value Graph::slice(Value x, int axis, int64_t begin, int64_t end) {
  const Tensor part = dense_tensor(*this, x).slice(axis, begin, end);
  const int64_t from_start = axis < 0 ? axis + part.rank() : axis;
  return append({.kind = Kind::slice,
                 .name = "slice",
                 .operands = {x, from_start, begin, end},
                 .viewed = {x}},
                {{part.dtype, part.shape}})[0];
}

Value Graph::reshape(Value x, const Dims& shape) {
  const Tensor source = dense_tensor(*this, x);
  check_reshape(source, shape);
  return append({.kind = Kind::reshape, .name = "reshape", .operands = {x}, .viewed = {x}},
                {{source.dtype, shape}})[0];
}

void Graph::validate() const {
  std::vector<bool> is_made(values.size());
  const auto mark = [&](Value value, bool was_made, std::string_view rule) {
    static_cast<void>((*this)[value]);
    require(is_made[number_of(value)] == was_made, "[graph] nodes", rule,
            text("value ", number_of(value)));
    is_made[number_of(value)] = true;
  };
  const auto make = [&](Value value) { mark(value, false, "each value to be made once"); };
  const auto use = [&](Value value) { mark(value, true, "each value to be made before its use"); };
  std::ranges::for_each(inputs, make);
  for (const Node& node : nodes) {
    std::ranges::for_each(node.tensors(), use);
    std::ranges::for_each(node.results, make);
    if (node.op == nullptr) continue;
    const auto spec_of = [&](Value value) { return (*this)[value].spec; };
    require(std::ranges::equal(describe(*node.op, node.operands).second, node.results, is_same, {},
                               spec_of),
            text("[", node.name, "] results"), "the types and shapes of its outputs", "others");
  }
  std::ranges::for_each(outputs, use);
}

}  // namespace latentops::graph
