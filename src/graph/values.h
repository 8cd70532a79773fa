// What the graph's files share: values' sizes, views, and calls made of operands.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <string_view>
#include <vector>

#include "latentops/check.h"
#include "latentops/graph.h"

namespace latentops::graph {

using latentops::to_text;
using Kind = Node::Kind;

inline size_t number_of(Value value) { return static_cast<size_t>(value); }
inline Value source_of(const Node& node) { return std::get<Value>(node.operands[0]); }
inline int64_t integer_at(const Node& node, size_t position) {
  return std::get<int64_t>(node.operands[position]);
}

template <class Range, class Item>
bool contains(const Range& range, const Item& item) {
  return std::find(range.begin(), range.end(), item) != range.end();
}

inline bool is_same(const TensorSpec& a, const TensorSpec& b) {
  return a.dtype == b.dtype && a.shape == b.shape;
}

// Each result depends on the input at the same position alone.
inline bool is_activation(const Node& node) {
  return node.op != nullptr &&
         (node.name == "gelu" || node.name == "silu" || node.name == "sigmoid");
}

// Whether we allocate its results.
inline bool has_dense_results(const Node& node) {
  return node.kind == Kind::operation || node.function != nullptr;
}

Tensor dense_tensor(const Graph& graph, Value value, void* data = nullptr);
// Throws unless a tensor can have these sizes.
void check_size(const TensorSpec& spec);
// Throws unless the shape has as many elements as x.
void check_reshape(const Tensor& x, const Dims& shape);
// Rounded up to whole cache lines.
size_t bytes_of(const TensorSpec& spec);
// Throws unless the tensor has the type, shape and device of `like`.
void check_like(std::string_view name, size_t position, const Tensor& tensor, const Tensor& like);

Node permutation(Value x, const Dims& axes, Value result);
Dims axes_of(const Node& permute);
// What a view node makes of `x`.
Tensor view_of(const Graph& graph, const Node& node, Tensor x);

// The strides that values have inside runs: those of operators' dense results, and of views of
// them.
class RunStrides {
 public:
  explicit RunStrides(const Graph& graph) : graph_(graph) {}

  // The node is an operator, or a view of what has been added. Returns false for a reshape that
  // would need a copy.
  bool add(const Node& node);

 private:
  const Graph& graph_;
  std::map<Value, Tensor> views_;
};

// The operator's arguments, but for its outputs, as operands.
std::vector<Operand> default_operands(const Operator& op);
// Its tensors are dense, and have no data.
Call call_of(const Graph& graph, const Operator& op, const std::vector<Operand>& operands);

// Makes every reader of a value read its entry in `new_values`.
void rename(Node& node, const std::vector<Value>& new_values);

}  // namespace latentops::graph
