// The rules that hold for the arguments of every operator. They need only its schema.
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "core/overlap.h"
#include "latentops/registry.h"

namespace latentops {

template <class T>
const T& field_of(const void* args, const Argument& argument) {
  return *reinterpret_cast<const T*>(static_cast<const std::byte*>(args) + argument.offset);
}

// The gradient of an absent input is not.
inline bool is_wanted(const Operator& op, const void* args, const Argument& output) {
  if (output.rule.only_if < 0) return true;
  return field_of<bool>(args, op.arguments[output.rule.only_if]) &&
         (!output.is_gradient || field_of<Tensor>(args, op.arguments[output.rule.like]));
}

// What an argument takes, in words.
std::string expectation(const Argument& argument);

// Construction checks everything but the outputs and the tensors' addresses.
class CheckedArguments {
 public:
  CheckedArguments(const Operator& op, const void* args);

  void check_outputs();
  // Checks that memory may be read and written as the schema says.
  void check_memory() const;
  void check_workspace(std::span<std::byte> workspace, size_t needed) const;

  TensorSpec spec_of(const Argument& output) const;
  OutputSpecs outputs() const;
  const Kernel& kernel(bool reference) const;
  Device device() const { return tensors_[0].tensor->device; }
  bool on_cpu() const { return device().type == DeviceType::cpu; }

 private:
  struct Present {
    const Argument* argument;
    const Tensor* tensor;
    Extent extent;
  };

  void add_tensor(const Argument& argument);
  void check_written(const Present& written) const;

  const Operator& op_;
  const void* args_;
  std::array<Present, kMaxArguments> tensors_;
  int count_ = 0;
};

}  // namespace latentops
