// What we need of torch, found at run time so that one build serves every version, or none.
#pragma once

#include <nanobind/nanobind.h>

#include <span>
#include <string>

#include "dlpack.h"
#include "latentops/runtime.h"
#include "latentops/tensor.h"

namespace latentops::python {

namespace nb = nanobind;

class Torch {
 public:
  // Null unless `object` is a torch tensor. Never imports torch.
  static const Torch* of(nb::handle object);

  // Null for a torch too old to have the table.
  const dlpack::ExchangeTable* exchange_table() const { return exchange_table_; }
  // Without it: a capsule, and the name of the real type if the capsule says int8 in its place.
  nb::object to_capsule(nb::handle tensor) const { return export_(tensor); }

  // A dense tensor on the device of `like`, of which `view` is the view.
  nb::object new_empty(nb::handle like, const Tensor& view, const TensorSpec& spec) const;

  // DLPack leaves out the sign of a lazily negated view.
  bool is_negated(nb::handle tensor) const;

  // Whether it is of a subclass that defines __torch_dispatch__, such as a compiler's fake tensor.
  bool has_own_dispatch(nb::handle tensor) const;

  // Whether it is a meta tensor, or the wrapper of a transform such as vmap. Slow.
  bool is_abstract(nb::handle tensor) const;

  // Whether a dispatch mode or the JIT's tracer expects to see every operator.
  bool is_recording() const;

  // Whether autograd, in either direction, follows any of these tensors.
  bool tracks_any(std::span<PyObject* const> tensors) const;

  // Whether torch has been taught this operator's gradient.
  bool has_gradient(const std::string& op) const;

  // The low type, if autocast is on for that device.
  DType autocast_type(bool on_cuda) const;

  // Lets autograd notice that tensors it has saved were overwritten.
  void bump_versions(std::span<PyObject* const> tensors) const;

  // torch's own threads, so that two pools do not fight for the cores.
  Context context() const;

 private:
  explicit Torch(nb::handle module);

  nb::object tensor_type_;
  nb::object parameter_type_;
  nb::object dispatch_name_;
  nb::object plain_dispatch_;
  nb::object count_dispatch_modes_;
  nb::object is_tracing_;
  nb::object is_abstract_;
  nb::object is_neg_;
  nb::object requires_grad_name_;
  nb::object is_grad_enabled_;
  nb::object forward_ad_globals_;
  nb::object forward_level_name_;
  nb::object increment_version_;
  nb::object get_num_threads_;
  nb::object export_;
  nb::object empty_like_;
  nb::object new_empty_name_;
  nb::object module_;
  nb::object differentiable_;
  nb::object is_any_autocast_on_;
  nb::object autocast_type_;
  const dlpack::ExchangeTable* exchange_table_ = nullptr;
  void* parallel_for_ = nullptr;
  int32_t (*thread_count_)(uint32_t*) = nullptr;
};

// Call once, as the module loads.
void watch_for_forks();

}  // namespace latentops::python
