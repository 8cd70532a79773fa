#include "graph/values.h"

#include <cmath>
#include <cstring>
#include <optional>

#include "core/arena.h"
#include "core/arguments.h"
#include "core/overlap.h"
#include "latentops/loops.h"
#include "latentops/numbers.h"

namespace latentops::graph {
namespace {

// The strides of x's elements in another shape, if there are any. From the last axis on, x is cut
// into chunks that are evenly spaced in memory. No new axis may span two of them.
std::optional<Dims> reshaped_strides(const Tensor& x, const Dims& shape) {
  Dims strides = dense_strides(shape);
  if (x.elements() <= 1) return strides;
  int old_axis = x.rank() - 1;
  int64_t left = 1;  // of the chunk, in steps of `stride`
  int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    for (; left % shape[axis] != 0; --old_axis) {
      if (x.shape[old_axis] == 1) continue;
      if (left == 1) stride = x.strides[old_axis];
      if (x.strides[old_axis] != stride * left) return std::nullopt;
      left *= x.shape[old_axis];
    }
    strides[axis] = stride;
    stride *= shape[axis];
    left /= shape[axis];
  }
  return strides;
}

}  // namespace

void check_size(const TensorSpec& spec) {
  require(extent_of(Tensor(nullptr, spec.dtype, spec.shape)).has_value(), "[graph] shape",
          "sizes that are not negative, and at most 2^56 bytes", spec.shape);
}

void check_reshape(const Tensor& x, const Dims& shape) {
  if (Tensor(nullptr, x.dtype, shape).elements() != x.elements())
    refuse(ErrorKind::value, "[reshape] shape", text(x.elements(), " elements"), text(shape));
}

Tensor dense_tensor(const Graph& graph, Value value, void* data) {
  Tensor tensor(data, graph[value].spec.dtype, graph[value].spec.shape);
  tensor.device = graph.device;
  return tensor;
}

size_t bytes_of(const TensorSpec& spec) {
  const int64_t count = Tensor(nullptr, spec.dtype, spec.shape).elements();
  return round_up(count * size_of(spec.dtype), Arena::kAlignment);
}

void check_like(std::string_view name, size_t position, const Tensor& tensor, const Tensor& like) {
  if (tensor.dtype == like.dtype && tensor.shape == like.shape && tensor.device == like.device &&
      tensor.strides.rank() == like.rank())
    return;
  const auto words = [](const Tensor& each) {
    return text(each.dtype, " ", each.shape, " on ", each.device);
  };
  const bool is_of_its_kind = tensor.dtype == like.dtype && tensor.device == like.device;
  refuse(is_of_its_kind ? ErrorKind::value : ErrorKind::type,
         text("[graph] ", name, "[", position, "]"), words(like), words(tensor));
}

Node permutation(Value x, const Dims& axes, Value result) {
  Node node{.kind = Kind::permute, .name = "permute", .results = {result}, .viewed = {x}};
  node.operands.emplace_back(x);
  node.operands.insert(node.operands.end(), axes.begin(), axes.end());
  return node;
}

Dims axes_of(const Node& permute) {
  std::vector<int64_t> axes;
  for (size_t i = 1; i < permute.operands.size(); ++i) axes.push_back(integer_at(permute, i));
  return Dims(axes);
}

Tensor view_of(const Graph& graph, const Node& node, Tensor x) {
  if (node.kind == Kind::slice)
    return x.slice(static_cast<int>(integer_at(node, 1)), integer_at(node, 2), integer_at(node, 3));
  const Tensor source = x;
  if (node.kind == Kind::reshape) {
    x.shape = graph[node.results[0]].spec.shape;
    check_reshape(source, x.shape);
    const std::optional<Dims> strides = reshaped_strides(source, x.shape);
    if (!strides)
      refuse(ErrorKind::value, "[reshape] x", text("strides that allow a view of shape ", x.shape),
             text("shape ", source.shape, " with strides ", source.strides));
    x.strides = *strides;
    return x;
  }
  for (int axis = 0; axis < x.rank(); ++axis) {
    const auto from = static_cast<int>(integer_at(node, axis + 1));
    x.shape[axis] = source.shape[from];
    x.strides[axis] = source.strides[from];
  }
  return x;
}

bool RunStrides::add(const Node& node) {
  if (!node.is_view()) return true;
  const auto found = views_.find(source_of(node));
  const Tensor x = found != views_.end() ? found->second : dense_tensor(graph_, source_of(node));
  if (node.kind == Kind::reshape && !reshaped_strides(x, graph_[node.results[0]].spec.shape))
    return false;
  views_[node.results[0]] = view_of(graph_, node, x);
  return true;
}

std::vector<Operand> default_operands(const Operator& op) {
  const Call call(op);
  std::vector<Operand> all;
  for (const Argument& argument : op.arguments) {
    if (argument.role == Role::output) break;
    Operand& operand = all.emplace_back();
    if (argument.role == Role::integer) operand = field_of<int64_t>(call.args(), argument);
    if (argument.role == Role::flag) operand = int64_t{field_of<bool>(call.args(), argument)};
    if (argument.role == Role::real && !argument.optional)
      operand = field_of<double>(call.args(), argument);
    if (argument.role != Role::choice) continue;
    int32_t number = 0;
    std::memcpy(&number, &field_of<std::byte>(call.args(), argument), sizeof number);
    const auto choice = std::ranges::find(argument.choices, number, &Choice::value);
    if (choice != argument.choices.end()) operand = std::string(choice->name);
  }
  return all;
}

Call call_of(const Graph& graph, const Operator& op, const std::vector<Operand>& operands) {
  Call call(op);
  for (size_t i = 0; i < operands.size(); ++i) {
    const Argument& argument = op.arguments.at(i);
    const Operand& operand = operands[i];
    if (const auto* value = std::get_if<Value>(&operand)) {
      if (graph[*value].spec.dtype == DType::none)
        call.refuse(ErrorKind::type, argument, "a value of another type or device");
      call.set_tensor(argument, dense_tensor(graph, *value));
    }
    if (const auto* real = std::get_if<double>(&operand)) call.set_real(argument, *real);
    if (const auto* integer = std::get_if<int64_t>(&operand)) call.set_integer(argument, *integer);
    if (const auto* name = std::get_if<std::string>(&operand)) call.set_text(argument, *name);
  }
  return call;
}

void rename(Node& node, const std::vector<Value>& new_values) {
  const auto renew = [&](Value& value) {
    if (number_of(value) < new_values.size()) value = new_values[number_of(value)];
  };
  for (Operand& operand : node.operands) {
    if (auto* value = std::get_if<Value>(&operand)) renew(*value);
  }
  std::ranges::for_each(node.written, renew);
  std::ranges::for_each(node.viewed, renew);
}

}  // namespace latentops::graph
