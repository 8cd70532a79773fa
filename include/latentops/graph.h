// A graph of registered operators, views, and steps that only the host knows. See docs/graph.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "latentops/export.h"
#include "latentops/registry.h"

namespace latentops::graph {

inline constexpr size_t kMaxValues = 1 << 20;

// A tensor of a graph, by its number.
enum class Value : int32_t {};

// An absent tensor, a tensor, a real, an integer or a flag, or a choice.
using Operand = std::variant<std::monostate, Value, double, int64_t, std::string>;
using NamedOperands = std::vector<std::pair<std::string, Operand>>;

// When a value may change: never, when a fixed input such as a prompt does, or at each call.
enum class Stage { weights, fixed, call };

// It fills `results`, which are dense. `tensors` are the node's operands that are tensors.
using HostFunction = std::function<void(std::span<const Tensor> tensors,
                                        std::span<const Tensor> results, const Context& context)>;

// A step that the optimiser cannot look into. Patterns match it by its name and operands.
struct HostStep {
  std::string name;
  std::vector<Operand> operands{};
  std::vector<TensorSpec> results{};  // DType::none for what is no tensor of ours
  std::vector<Value> written{};       // the operands that it changes
  std::vector<Value> viewed{};        // those whose memory its results may share
  bool has_effects = false;           // it draws random numbers, or keeps its operands
  bool reads_data = true;             // which one that surely makes a view does not
  HostFunction function{};            // for a Program; without one, the host makes the results
};

struct Node {
  enum class Kind {
    operation,  // a registered operator; operands follow its schema
    offer,      // the same, left to the host unless a pass claims it
    host,
    permute,  // x, then the axes
    slice,    // x, axis, begin, end
    reshape,  // x. A Program needs strides that allow a view; another host may copy.
  };

  bool is_view() const { return kind >= Kind::permute; }
  std::vector<Value> tensors() const {
    std::vector<Value> all;
    for (const Operand& operand : operands) {
      if (const auto* value = std::get_if<Value>(&operand)) all.push_back(*value);
    }
    return all;
  }

  Kind kind = Kind::host;
  std::string name{};
  const Operator* op = nullptr;
  std::vector<Operand> operands{};
  std::vector<Value> results{};  // an operator's are the outputs that were asked for
  std::vector<Value> written{};
  std::vector<Value> viewed{};
  bool has_effects = false;
  bool reads_data = true;
  HostFunction function{};
  std::string label{};  // where it comes from, for reports

  // What the passes decide.
  bool is_replacement = false;
  Stage stage = Stage::call;
  int run = -1;  // Neighbours with the same number are one native call.
};

// What an operator's rule (Declaration::declines) has said of one place in a graph.
struct Decision {
  const Operator* op = nullptr;
  std::vector<Operand> operands{};
  Site site{};
  bool is_declined = false;
};

// Nodes run in the order in which they were added. Its methods throw Error for bad arguments.
class LATENTOPS_API Graph {
 public:
  struct ValueInfo {
    TensorSpec spec;
    Stage stage = Stage::call;
    int64_t offset = -1;  // in the arena, if it has a place there
  };

  explicit Graph(Device where = {}) : device(where) {}

  Value input(const TensorSpec& spec, Stage stage = Stage::call);
  void output(Value value);

  // These return the operator's outputs. Options that are not named have their defaults.
  std::vector<Value> call(std::string_view op, const NamedOperands& arguments);
  std::vector<Value> offer(std::string_view op, const NamedOperands& arguments);
  std::vector<Value> host(HostStep step);

  Value permute(Value x, const Dims& axes);
  Value slice(Value x, int axis, int64_t begin, int64_t end);
  Value reshape(Value x, const Dims& shape);

  const ValueInfo& operator[](Value value) const;
  ValueInfo& operator[](Value value);

  // For passes. A node is not part of the graph until it is put in `nodes`.
  Value add_value(const TensorSpec& spec);
  // A checked node with no results yet, and what they must look like.
  std::pair<Node, std::vector<TensorSpec>> describe(const Operator& op,
                                                    std::vector<Operand> operands) const;
  // Throws unless each value is made once, before its use, and operators take their operands.
  void validate() const;

  Device device;
  std::vector<Node> nodes;
  std::vector<ValueInfo> values;
  std::vector<Value> inputs;
  std::vector<Value> outputs;
  // Whether an input that is written may share memory with another. Constants never do.
  bool inputs_may_overlap = true;
  bool is_planned = false;
  size_t arena_size = 0;
  // Those that the passes took. With other sizes they may not hold.
  std::vector<Decision> decisions;

 private:
  std::vector<Value> append(Node node, const std::vector<TensorSpec>& results);
};

// Who makes, reads and shares each value. It describes the graph as it was at construction.
class LATENTOPS_API Flow {
 public:
  explicit Flow(const Graph& graph);

  // Positions in `nodes`. An input's producer is -1.
  int producer(Value value) const { return of(value).producer; }
  const std::vector<int>& readers(Value value) const { return of(value).readers; }
  bool is_output(Value value) const { return of(value).is_output; }

  // A family is a value, and all that may be views of the same memory.
  size_t family(Value value) const { return of(value).family; }
  bool is_written(Value value) const { return families_[family(value)].is_written; }
  // Whether the memory may be used once the call has returned.
  bool escapes(Value value) const { return families_[family(value)].escapes; }
  int last_use(Value value) const { return families_[family(value)].last_use; }
  bool may_share(Value a, Value b) const;
  // Two values may share memory exactly when this number is the same. It is at most the number of
  // values.
  size_t alias_class(Value value) const;

 private:
  struct Use {
    int producer = -1;
    std::vector<int> readers{};
    bool is_output = false;
    size_t family = 0;
  };
  struct Family {
    bool is_written = false;
    bool escapes = false;
    bool is_callers = false;
    int last_use = -1;
  };

  const Use& of(Value value) const { return uses_.at(static_cast<size_t>(value)); }
  void find_families(const Graph& graph);

  std::vector<Use> uses_;
  std::vector<Family> families_;
};

}  // namespace latentops::graph
