// Operators by name: their schemas, their kernels, and calls put together at run time.
// This is what the bindings are made of. Unlike ops.h, it may change between releases.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>
#include <span>
#include <string_view>
#include <vector>

#include "latentops/error.h"
#include "latentops/export.h"
#include "latentops/runtime.h"
#include "latentops/tensor.h"

namespace latentops {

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

struct Choice {
  std::string_view name;
  int32_t value;
};

// An output's type and shape, as data, so that compilers can apply it to symbolic sizes too.
// Arguments are named by their positions in the schema.
struct OutputRule {
  struct Axis {
    int argument = 0;
    int axis = 0;
    // If set, it gives the size instead. It may read options, types and the last axes of tensors
    // that are not indices, and must bear arguments that have not been checked.
    int64_t (*compute)(const void* args) = nullptr;
  };

  // The input whose type it has, or the choice that names its type. If `axes` is empty, it has
  // that input's shape too.
  int like = 0;
  DType dtype = DType::none;  // its type, if that is fixed
  std::vector<Axis> axes{};   // where each of its sizes comes from
  int only_if = -1;           // the flag that asks for it; negative for always
};

// One field of an operator's argument struct.
struct Argument {
  std::string_view name;
  Role role = Role::input;
  size_t offset = 0;
  std::span<const DType> types{};     // of a tensor
  bool optional = false;              // a tensor that may be absent, or a real that is then NaN
  std::span<const Choice> choices{};  // of a choice
  bool numbered = false;              // a choice that may be given by number too
  OutputRule rule{};                  // of an output

  bool is_tensor() const { return role == Role::input || is_written(); }
  bool is_written() const { return role == Role::updated || role == Role::output; }
};

// Kernels see checked arguments, a positive thread count and the workspace that they asked for.
// Off the CPU, they allocate that themselves if the caller has given none.
struct Kernel {
  void (*run)(const void* args, const Context& context, Device device) = nullptr;
  size_t (*workspace_size)(const void* args, int threads) = nullptr;
};

inline constexpr int kMaxArguments = 24;
inline constexpr int kMaxOutputs = 4;
inline constexpr size_t kMaxArgsSize = 4096;

// In the order of the schema's outputs. One that was not asked for has DType::none.
using OutputSpecs = std::array<TensorSpec, kMaxOutputs>;

// Every `args` below points to the operator's own argument struct.
struct LATENTOPS_API Operator {
  struct Backend {
    DeviceType device;
    Kernel kernel;
  };

  std::string_view name;
  std::vector<Argument> arguments;
  // The bytes of the argument struct, with its defaults.
  std::vector<std::byte> defaults;
  // Checks shapes and options. Reads no tensor's data.
  void (*check)(const void* args) = nullptr;
  // Checks the values of indices that are in CPU memory. May be null.
  void (*check_indices)(const void* args) = nullptr;
  Kernel reference;
  std::vector<Backend> backends;

  const Argument& argument(std::string_view argument_name) const;

  // These throw Error for bad arguments. The first two ignore the outputs' fields, and only the
  // last touches a tensor's data.
  OutputSpecs output_specs(const void* args) const;
  size_t workspace_size(const void* args, const Context& context) const;
  void check_outputs(const void* args) const;
  void run(const void* args, const Context& context) const;
};

// Operators live as long as the process.
LATENTOPS_API std::vector<const Operator*> list_operators();
LATENTOPS_API const Operator& find_operator(std::string_view name);

// The arguments of any operator, for callers that learn its schema at run time.
class LATENTOPS_API Call {
 public:
  explicit Call(const Operator& op) : op_(&op) {
    std::memcpy(storage_.data(), op.defaults.data(), op.defaults.size());
  }

  const Operator& op() const { return *op_; }
  const void* args() const { return storage_.data(); }

  // T is the type that the argument's role names.
  template <class T>
  T& field(const Argument& argument) {
    return *std::launder(reinterpret_cast<T*>(storage_.data() + argument.offset));
  }

  // Each throws Error if the argument takes no such value.
  void set_tensor(const Argument& argument, const Tensor& value);
  void set_real(const Argument& argument, double value);
  void set_integer(const Argument& argument, int64_t value);
  void set_text(const Argument& argument, std::string_view value);

  // Whether this output is asked for.
  bool wants(const Argument& output) const;

  // Throws the Error that says what `argument` takes, and that it got something else.
  [[noreturn]] void refuse(ErrorKind kind, const Argument& argument, std::string_view got) const;

 private:
  const Operator* op_;
  alignas(std::max_align_t) std::array<std::byte, kMaxArgsSize> storage_;
};

}  // namespace latentops
