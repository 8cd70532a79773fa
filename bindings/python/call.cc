#include "call.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "gil.h"
#include "options.h"
#include "tensors.h"
#include "torch.h"

namespace latentops::python {
namespace {

// Borrowed references to some of a call's tensors.
class TensorList {
 public:
  void add(nb::handle tensor) { items_[count_++] = tensor.ptr(); }
  std::span<PyObject* const> all() const { return std::span(items_).first(count_); }

 private:
  std::array<PyObject*, kMaxArguments> items_;
  size_t count_ = 0;
};

nb::handle results_module() {
  static PyObject* module = nullptr;  // Guarded by the GIL, and never freed.
  if (module == nullptr) module = nb::module_::import_("latentops._results").release().ptr();
  return module;
}

// With inputs of at most this many values a call takes about a microsecond, and keeps the GIL:
// giving it up would cost more than that, and far more if another thread took it.
constexpr uint64_t kShortCall = 8192;

class PythonCall {
 public:
  PythonCall(const Operator& op, const ArgumentValues& values, Entry entry)
      : call_(op), values_(values), entry_(entry) {}

  void read_arguments() {
    const Operator& op = call_.op();
    for (size_t i = 0; i < op.arguments.size() && !declined_; ++i) {
      const Argument& argument = op.arguments[i];
      const nb::handle value = values_[i];
      if (!argument.is_tensor()) {
        set_option(call_, argument, value);
      } else if (!value.is_none()) {
        set_tensor(argument, value);
      }
      if (argument.role == Role::output) {
        outputs_.at(output_count_++) = {.argument = &argument, .object = nb::borrow(value)};
      }
    }
  }

  nb::object run(bool has_every_output) {
    const bool stands_in_for_torch = torch_ != nullptr && entry_ == Entry::direct;
    if (declined_ || (stands_in_for_torch && torch_->is_recording())) return nb::not_implemented();
    const bool is_tracked =
        torch_ != nullptr && may_decline() && torch_->tracks_any(torch_floats_.all());
    if ((is_tracked && (entry_ == Entry::autograd || torch_->has_gradient(call_.op().name))) ||
        (stands_in_for_torch && needs_casts()))
      return nb::not_implemented();
    allocate_outputs();
    nb::object join_graph;
    if (is_tracked) join_graph = check_autograd();
    Context context = is_on_cuda()        ? cuda_context()
                      : torch_ != nullptr ? torch_->context()
                                          : Context{};
    context.reference = entry_ == Entry::reference;
    const Interruptible interruptible(has_signal_handler_raised);
    const auto run_operator = [&] { call_.op().run(call_.args(), context); };
    try {
      is_long_ ? without_gil(run_operator) : run_operator();
    } catch (const Interrupted&) {
      const nb::error_scope keeps_the_handlers_exception;
      count_writes();
      throw;
    }
    if (is_on_cuda() && has_foreign_tensor_) hold_tensors();
    count_writes();
    if (join_graph.is_valid()) join_graph();
    if (has_every_output) add_empty_outputs();
    return results();
  }

 private:
  struct Output {
    const Argument* argument = nullptr;
    nb::object object{};
    bool is_buffer = false;  // still to be turned into the first tensor's kind
  };

  bool may_decline() const { return entry_ == Entry::direct || entry_ == Entry::autograd; }

  void count_writes() const {
    if (!torch_written_.all().empty()) torch_->bump_versions(torch_written_.all());
  }

  void set_tensor(const Argument& argument, nb::handle value, bool is_new = false) {
    auto& view = call_.field<Tensor>(argument);
    try {
      Viewed viewed = view_tensor(value, values_[0], view, !is_new && entry_ != Entry::autograd);
      is_long_ |=
          argument.role == Role::input && static_cast<uint64_t>(view.elements()) > kShortCall;
      if (viewed.keep_alive.is_valid()) kept_.push_back(std::move(viewed.keep_alive));
      has_foreign_tensor_ |= viewed.torch == nullptr;
      if (viewed.torch == nullptr || is_new) return;
      torch_ = viewed.torch;
    } catch (const Unusable& why) {
      declined_ = why.is_for_dispatcher && may_decline() && !is_new;
      if (declined_) return;
      why.raise(call_, argument);
    }
    if (is_floating(view.dtype)) torch_floats_.add(value);
    if (argument.is_written()) torch_written_.add(value);
  }

  const Tensor& first() { return call_.field<Tensor>(call_.op().arguments[0]); }
  bool is_on_cuda() { return first().device.type == DeviceType::cuda; }

  // As in torch, a call that is given its outputs is never cast.
  bool needs_casts() {
    const DType low = torch_->autocast_type(is_on_cuda());
    if (low == DType::none ||
        std::ranges::any_of(outputs(), [](const Output& each) { return !each.object.is_none(); }))
      return false;
    const auto& arguments = call_.op().arguments;
    ArgumentTypes types{};
    for (size_t i = 0; i < arguments.size(); ++i)
      types[i] = arguments[i].is_tensor() ? call_.field<Tensor>(arguments[i]).dtype : DType::none;
    return call_.op().autocast(types, low) != types;
  }

  // torch's allocator is fast, and keeps what a graph has captured. CuPy's would reuse that.
  Context cuda_context() {
    Context context;
    const size_t bytes = call_.op().workspace_size(call_.args(), context);
    const nb::object stream = streams_module().attr("current")(values_[0], first().device.index);
    context.stream = reinterpret_cast<void*>(nb::cast<uintptr_t>(stream));
    if (bytes == 0 || Torch::of(values_[0]) == nullptr) return context;
    workspace_ = results_module().attr("allocate")(values_[0], nb::make_tuple(bytes), "uint8");
    Tensor view;
    view_tensor(workspace_, values_[0], view);
    context.workspace = {static_cast<std::byte*>(view.data), bytes};
    return context;
  }

  // The kernel is only queued, so what it reads and writes must outlive this call.
  void hold_tensors() {
    nb::list tensors;
    nb::list capsules;
    for (size_t i = 0; i < values_.size(); ++i) {
      if (call_.op().arguments[i].is_tensor() && !values_[i].is_none()) tensors.append(values_[i]);
    }
    for (const nb::object& capsule : kept_) capsules.append(capsule);
    streams_module().attr("hold_while_queued")(first().device.index, tensors, capsules);
  }

  std::span<Output> outputs() { return std::span(outputs_).first(output_count_); }

  // None if we cannot make one of that kind. torch's are the most common, and take no Python.
  nb::object new_like_first(const TensorSpec& spec) {
    if (const Torch* torch = Torch::of(values_[0]))
      return torch->new_empty(values_[0], first(), spec);
    nb::list shape;
    for (const int64_t size : spec.shape) shape.append(size);
    const nb::object allocate = results_module().attr("allocate");
    return parking_at_exit([&] { return allocate(values_[0], shape, name_of(spec.dtype)); });
  }

  void allocate_outputs() {
    const auto is_missing = [&](const Output& output) {
      return output.object.is_none() && call_.wants(*output.argument);
    };
    if (std::ranges::none_of(outputs(), is_missing)) return;
    const OutputSpecs specs = call_.op().output_specs(call_.args());
    for (size_t i = 0; i < output_count_; ++i) {
      Output& output = outputs_[i];
      if (!is_missing(output)) continue;
      output.object = new_like_first(specs[i]);
      output.is_buffer = output.object.is_none();
      if (output.is_buffer && is_on_cuda()) {
        Unusable{
            ErrorKind::type,
            "a tensor to fill (out=), as we cannot make a " + class_name(values_[0]) + " on a GPU",
            "none"}
            .raise(call_, *output.argument);
      }
      if (output.is_buffer) output.object = new_dlpack_buffer(specs[i]);
      set_tensor(*output.argument, output.object, true);
    }
  }

  void add_empty_outputs() {
    for (Output& output : outputs()) {
      if (!output.object.is_none()) continue;
      const OutputRule& rule = output.argument->rule;
      const Argument& like = call_.op().arguments[rule.like];
      const DType type = rule.dtype != DType::none ? rule.dtype
                         : like.is_tensor()        ? call_.field<Tensor>(like).dtype
                                                   : call_.field<DType>(like);
      output.object = new_like_first({type != DType::none ? type : first().dtype, {0}});
    }
  }

  // Refuses what autograd would refuse too late. Returns the step that follows the write.
  nb::object check_autograd() {
    const nb::dict read;
    const nb::dict written;
    const auto& arguments = call_.op().arguments;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!arguments[i].is_tensor()) continue;
      (arguments[i].is_written() ? written : read)[nb::cast(arguments[i].name)] = values_[i];
    }
    for (const Output& output : outputs()) written[nb::cast(output.argument->name)] = output.object;
    return nb::module_::import_("latentops.torch._eager")
        .attr("prepare")(call_.op().name, read, written);
  }

  nb::object results() {
    for (Output& output : outputs()) {
      if (output.is_buffer)
        output.object = results_module().attr("adopt")(values_[0], output.object);
    }
    if (output_count_ <= 1) return output_count_ == 0 ? nb::none() : outputs_[0].object;
    nb::object all = nb::steal(PyTuple_New(static_cast<Py_ssize_t>(output_count_)));
    if (!all.is_valid()) throw nb::python_error();
    for (size_t i = 0; i < output_count_; ++i) {
      PyTuple_SetItem(all.ptr(), static_cast<Py_ssize_t>(i), outputs_[i].object.release().ptr());
    }
    return all;
  }

  Call call_;
  const ArgumentValues& values_;
  Entry entry_;
  bool declined_ = false;
  std::array<Output, kMaxOutputs> outputs_;
  size_t output_count_ = 0;
  std::vector<nb::object> kept_;  // DLPack capsules
  nb::object workspace_;
  bool is_long_ = false;
  bool has_foreign_tensor_ = false;  // one that is not torch's
  const Torch* torch_ = nullptr;
  TensorList torch_floats_;
  TensorList torch_written_;
};

}  // namespace

nb::object call_operator(const Operator& op, const ArgumentValues& values, Entry entry,
                         bool has_every_output) {
  if (values.size() != op.arguments.size()) {
    throw Error(ErrorKind::type, "[" + std::string(op.name) + "] arguments: expected " +
                                     std::to_string(op.arguments.size()) + ", got " +
                                     std::to_string(values.size()));
  }
  PythonCall call(op, values, entry);
  return parking_at_exit([&] {
    call.read_arguments();
    return call.run(has_every_output);
  });
}

}  // namespace latentops::python
