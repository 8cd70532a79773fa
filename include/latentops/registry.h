// Operators by name: their schemas, their kernels, and calls put together at run time.
// This is what the bindings are made of. Unlike ops.h, it may change between releases.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>
#include <string>
#include <string_view>
#include <vector>

#include "latentops/declaration.h"
#include "latentops/error.h"
#include "latentops/export.h"
#include "latentops/runtime.h"
#include "latentops/tensor.h"

namespace latentops {

// In the order of the schema's outputs. One that was not asked for has DType::none.
using OutputSpecs = std::array<TensorSpec, kMaxOutputs>;
// In the order of the schema's arguments. One that is no tensor, or absent, has DType::none.
using ArgumentTypes = std::array<DType, kMaxArguments>;

class Call;

// A registered operator. It lives as long as the process.
struct LATENTOPS_API Operator : Declaration {
  std::string plugin{};                  // empty for a built-in
  size_t build = 0;                      // a hash of the plug-in's file
  const Operator* derivative = nullptr;  // its backward operator, if it has one
  mutable std::array<std::atomic<int64_t>, kMaxTiles> tile_settings{};
  mutable std::atomic<const Operator*> replacement = nullptr;

  // What has its name now. A call keeps to one operator from start to end.
  const Operator& latest() const {
    const Operator* op = this;
    while (const Operator* const next = op->replacement) op = next;
    return *op;
  }

  const Argument& argument(std::string_view argument_name) const;

  // These throw Error for bad arguments. The first two ignore the outputs' fields, and only the
  // last touches a tensor's data.
  OutputSpecs output_specs(const void* args) const;
  size_t workspace_size(const void* args, const Context& context) const;
  void check_outputs(const void* args) const;
  void run(const void* args, const Context& context) const;

  // A call of the derivative, from two of this operator's structs: the values and their gradients.
  Call backward_call(const void* args, const void* grad) const;

  // The types that the arguments should have under mixed precision.
  ArgumentTypes autocast(ArgumentTypes given, DType low) const;
  // For programs that were built against 0.1.0, whose operators had at most 24 arguments.
  std::array<DType, 24> autocast(std::array<DType, 24> given, DType low) const;
};

LATENTOPS_API std::vector<const Operator*> list_operators();
LATENTOPS_API const Operator& find_operator(std::string_view name);
// The same, for an operator whose argument struct has this size.
LATENTOPS_API const Operator& find_operator(std::string_view name, size_t args_size);

// The arguments of any operator, for callers that learn its schema at run time.
class LATENTOPS_API Call {
 public:
  explicit Call(const Operator& op) : Call(op, op.defaults.data()) {}
  // A copy of the operator's argument struct.
  Call(const Operator& op, const void* args) : op_(&op) {
    std::memcpy(storage_.data(), args, op.defaults.size());
  }

  const Operator& op() const { return *op_; }
  const void* args() const { return storage_.data(); }
  std::byte* bytes() { return storage_.data(); }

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
  // A backward operator's: two structs, and a flag for each argument.
  static constexpr size_t kMostBytes = 2 * kMaxArgsSize + kMaxArguments;

  const Operator* op_;
  alignas(std::max_align_t) std::array<std::byte, kMostBytes> storage_;
};

}  // namespace latentops
