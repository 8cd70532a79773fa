// Python objects as tensor views, with no copy.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <span>
#include <string>

#include "latentops/error.h"
#include "latentops/registry.h"
#include "latentops/tensor.h"
#include "torch.h"

namespace latentops::python {

// An object that cannot be viewed. An empty `expected` means whatever the schema says.
struct Unusable {
  ErrorKind kind;
  std::string expected;
  std::string got;
  // A torch tensor with no memory of its own, which torch's dispatcher may know what to do with.
  bool is_for_dispatcher = false;

  [[noreturn]] void raise(const Call& call, const Argument& argument) const;
};

struct Viewed {
  const Torch* torch = nullptr;  // for a torch tensor
  nb::object keep_alive{};       // while the view is in use
};

// Fills in `view`, or throws Unusable. `first` is the call's first tensor, which picks its stream.
Viewed view_tensor(nb::handle object, nb::handle first, Tensor& view, bool may_be_negated = true);

nb::handle streams_module();

// For checks alone. `dtype` is NumPy's name. Throws Unusable.
Tensor view_without_data(const std::string& dtype, std::span<const int64_t> shape);

// Uninitialised memory, as an object that any framework can adopt through DLPack.
nb::object new_dlpack_buffer(const TensorSpec& spec);

std::string class_name(nb::handle object);

// Call once, as the module loads.
void import_numpy();

}  // namespace latentops::python
