// An operator as plain data. Schema makes one; the registry and every binding read it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "latentops/runtime.h"
#include "latentops/tensor.h"

namespace latentops {

inline constexpr int kMaxArguments = 64;
inline constexpr int kMaxOutputs = 4;
inline constexpr size_t kMaxArgsSize = 12288;  // enough for every argument to be a tensor

// What an argument is, and the type of its field. The numbers are part of the C ABI.
enum class Role : int32_t {
  input,    // Tensor, read
  updated,  // Tensor, partly overwritten
  output,   // Tensor, filled
  real,     // double
  integer,  // int64_t
  flag,     // bool
  choice,   // an enum over int32_t
};

// What mixed precision does to an fp16, bf16 or fp32 tensor. The numbers are part of the C ABI.
enum class Autocast : int32_t {
  keep,
  cache,       // Kept, and its type is forced on the next two kinds.
  low,         // Takes the low type.
  activation,  // Takes the widest type among its kind.
  weight,      // Becomes fp32, unless it has the type of the last two kinds.
  fp32,
};

struct Choice {
  std::string_view name;  // of a string literal
  int32_t value = 0;

  bool operator==(const Choice&) const = default;
};

// An output's type and shape, as data, so that compilers can apply it to symbolic sizes too.
// Arguments are named by their positions in the schema.
struct OutputRule {
  struct Axis {
    static constexpr int kAll = 100;
    static constexpr int kAllButLast = 101;

    int argument = 0;
    int axis = kAll;  // or one axis
    // If set, it gives one size instead.
    std::function<int64_t(const void* args)> compute{};
    // Then it reads only options, types and the last axes of tensors that are not indices, and
    // bears arguments that have not been checked. The other sizes stay symbolic.
    bool reads_only_widths = false;
    // Then its result is added to the size of that one axis.
    bool adds = false;
  };

  int like = 0;               // the input whose type it has, or the choice that names its type
  DType dtype = DType::none;  // its type, if that is fixed
  std::vector<Axis> axes{};   // where its sizes come from
  int only_if = -1;           // the flag that asks for it; negative for always
};

// One field of an operator's argument struct.
struct Argument {
  std::string name;
  Role role = Role::input;
  size_t offset = 0;
  std::vector<DType> types{};     // of a tensor
  bool optional = false;          // a tensor that may be absent, or a real that is then NaN
  std::vector<Choice> choices{};  // of a choice
  bool numbered = false;          // a choice that may be given by number too
  OutputRule rule{};              // of an output
  Autocast autocast = Autocast::keep;
  bool is_differentiated = false;  // an input that the backward pass gives a gradient
  bool is_saved = false;           // a tensor that the backward pass reads

  // In a backward operator: the forward argument that it is, is the gradient of, or asks that of.
  int source = -1;
  bool is_gradient = false;

  // An index that the kernel bounds at each read, and which therefore is not copied.
  bool is_bounded_by_kernel = false;
  // It is newer than the operator's release. Such an argument follows a backward operator's
  // `wants_` flags, and a user's function that takes the arguments by position need not take it.
  bool is_appended = false;
  // Of an updated tensor: the input that may be the very same view, as the kernel allows for that.
  int may_alias = -1;
  // An input whose address need not be a multiple of its element's size.
  bool may_be_misaligned = false;

  bool is_tensor() const { return role == Role::input || is_written(); }
  bool is_written() const { return role == Role::updated || role == Role::output; }
};

// A size that changes how a kernel cuts up its work, and not what it computes.
struct Tile {
  std::string name;
  int64_t standard = 0;
  std::vector<int64_t> candidates{};  // all that it may be
  bool changes_bits = false;          // by changing the order of a sum
};

// The least that a call must do.
struct Cost {
  static constexpr double kEveryTensor = -1;

  double operations = 0;        // floating-point; a multiply-add is two
  double bytes = kEveryTensor;  // read and written
  bool in_bf16 = false;         // whether the products may use bf16 instructions
};

// Kernels see checked arguments, and a context with a pool, a thread count, tile sizes and the
// workspace that they asked for.
struct Kernel {
  std::function<void(const void* args, const Context& context)> run{};
  std::function<size_t(const void* args, const Context& context)> workspace_size{};  // may be empty
};

// One direction of an operator.
struct Pass {
  struct Backend {
    DeviceType device;
    Kernel kernel;
  };

  std::vector<Backend> backends{};
  Kernel reference{};                            // may be empty
  std::function<Cost(const void* args)> cost{};  // may be empty
};

// Where in a graph the optimiser would put an operator.
struct Site {
  // Its first argument is another operator's result, so it would need no native call of its own.
  bool follows_operator = false;
  // Its first argument is a view with its axes reordered, so the last one may not be dense.
  bool is_transposed = false;
  // The host compiles its part of the graph, and so fuses small steps itself.
  bool host_compiles = false;
};

// Every `args` points to the operator's own argument struct.
struct Declaration {
  std::string name;
  std::vector<Argument> arguments{};
  // The bytes of the argument struct, with its defaults.
  std::vector<std::byte> defaults{};
  // Checks shapes and options. Reads no tensor's data. May be empty, as may the next.
  std::function<void(const void* args)> check{};
  // Checks the values of indices that are in CPU memory. Such an operator's int32 and int64 inputs
  // are copied first, so the kernel reads the values that were checked.
  std::function<void(const void* args)> check_indices{};
  Pass forward{};
  // Its `args` is two structs in a row: the call's, and one with each tensor's gradient.
  Pass backward{};
  std::vector<Tile> tiles{};
  // Only the references take fp64.
  bool fp64_by_reference = false;
  // What the graph optimiser may replace with it.
  std::vector<std::string> patterns{};
  // What it computes, for Python's help(). UTF-8.
  std::string description{};
  // Why the graph optimiser should leave this call's work to the host, or nothing. It may be empty.
  std::function<std::string(const void* args, const Site& site)> declines{};
};

}  // namespace latentops
