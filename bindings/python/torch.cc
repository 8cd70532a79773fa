#include "torch.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>

#include "gil.h"
#include "tensors.h"

namespace latentops::python {
namespace {

// OpenMP's threads do not survive a fork, and torch's parallel_for then waits for them for ever.
std::atomic<bool> forked = false;

// For a child that loads us only after the fork. Linux flags a process that forked without exec.
bool born_of_fork() {
  constexpr uint64_t kForkedNoExec = 0x40;
  std::string stat;
  std::getline(std::ifstream("/proc/self/stat"), stat, '\0');
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  std::string skipped;
  for (int field = 3; field < 9; ++field) fields >> skipped;
  uint64_t flags = 0;
  return fields >> flags && (flags & kForkedNoExec) != 0;
}

using TorchParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                     void (*body)(int64_t, int64_t, void*), void* state);

void run_on_torch(void* parallel_for, int workers, void (*work)(void*, int), void* job) {
  auto each = [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) work(job, static_cast<int>(worker));
  };
  const auto body = [](int64_t begin, int64_t end, void* state) {
    (*static_cast<decltype(each)*>(state))(begin, end);
  };
  if (reinterpret_cast<TorchParallelFor>(parallel_for)(0, workers, 1, body, &each) != 0) {
    throw std::runtime_error("[latentops] torch_parallel_for failed");
  }
}

bool is_true(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result).is(nb::handle(Py_True));
}

nb::object helper(const char* name) {
  return nb::module_::import_("latentops.torch._eager").attr(name);
}

nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

}  // namespace

void watch_for_forks() {
  forked = born_of_fork();
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

Torch::Torch(nb::handle module)
    : tensor_type_(module.attr("Tensor")),
      parameter_type_(module.attr("nn").attr("Parameter")),
      dispatch_name_(interned("__torch_dispatch__")),
      plain_dispatch_(tensor_type_.attr(dispatch_name_)),
      count_dispatch_modes_(module.attr("_C").attr("_len_torch_dispatch_stack")),
      is_tracing_(helper("is_jit_tracing")),
      is_abstract_(helper("is_abstract")),
      is_neg_(tensor_type_.attr("is_neg")),
      requires_grad_name_(interned("requires_grad")),
      is_grad_enabled_(module.attr("is_grad_enabled")),
      forward_ad_globals_(nb::module_::import_("torch.autograd.forward_ad").attr("__dict__")),
      forward_level_name_(interned("_current_level")),
      increment_version_(helper("increment_versions")),
      get_num_threads_(module.attr("get_num_threads")),
      export_(helper("export")),
      empty_like_(module.attr("empty_like")),
      new_empty_name_(interned("new_empty")),
      module_(nb::borrow(module)),
      differentiable_(helper("differentiable")),
      is_any_autocast_on_(module.attr("_C").attr("_is_any_autocast_enabled")),
      autocast_type_(helper("autocast_type")) {
  const nb::object capsule = nb::getattr(tensor_type_, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    const auto* table = static_cast<const dlpack::ExchangeTable*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    while (table != nullptr && table->version.major != dlpack::kMajorVersion) table = table->older;
    if (table != nullptr && table->view != nullptr) exchange_table_ = table;
  }
  // Part of torch's stable C ABI from 2.10.
  if (void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD)) {
    parallel_for_ = dlsym(library, "torch_parallel_for");
    thread_count_ =
        reinterpret_cast<decltype(thread_count_)>(dlsym(library, "torch_get_num_threads"));
  }
}

const Torch* Torch::of(nb::handle object) {
  // Guarded by the GIL, and never freed. Two threads may both make one, which does no harm.
  static const Torch* torch = nullptr;
  if (torch == nullptr) {
    const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (!module.is_valid() || !nb::hasattr(module, "Tensor") ||
        !nb::isinstance(object, module.attr("Tensor"))) {
      return nullptr;
    }
    torch = new Torch(module);
  }
  auto* type = reinterpret_cast<PyTypeObject*>(torch->tensor_type_.ptr());
  return PyObject_TypeCheck(object.ptr(), type) ? torch : nullptr;
}

nb::object Torch::new_empty(nb::handle like, const Tensor& view, const TensorSpec& spec) const {
  const bool has_its_type = spec.dtype == view.dtype;
  if (has_its_type && spec.shape == view.shape && view.strides == dense_strides(spec.shape))
    return empty_like_(like);
  nb::list shape;
  for (const int64_t size : spec.shape) shape.append(size);
  return parking_at_exit([&] {
    // torch takes a while to parse each argument, so it gets as few as will do.
    if (has_its_type)
      return spec.shape.rank() == 1 ? like.attr(new_empty_name_)(spec.shape[0])
                                    : like.attr(new_empty_name_)(shape);
    const std::string_view type = traits_of(spec.dtype).long_name;
    return like.attr(new_empty_name_)(
        shape, nb::arg("dtype") = module_.attr(nb::str(type.data(), type.size())));
  });
}

bool Torch::is_negated(nb::handle tensor) const { return is_neg_(tensor).is(nb::handle(Py_True)); }

bool Torch::has_own_dispatch(nb::handle tensor) const {
  const nb::handle type = tensor.type();
  return !type.is(tensor_type_) && !type.is(parameter_type_) &&
         !nb::getattr(type, dispatch_name_).is(plain_dispatch_);
}

bool Torch::is_abstract(nb::handle tensor) const { return nb::cast<bool>(is_abstract_(tensor)); }

bool Torch::is_recording() const {
  return nb::cast<int>(count_dispatch_modes_()) > 0 ||
         (!is_tracing_.is_none() && is_true(PyObject_CallNoArgs(is_tracing_.ptr())));
}

bool Torch::tracks_any(std::span<PyObject* const> tensors) const {
  PyObject* forward_level = PyDict_GetItem(forward_ad_globals_.ptr(), forward_level_name_.ptr());
  if (forward_level != nullptr && PyLong_AsLong(forward_level) >= 0) return true;
  return is_true(PyObject_CallNoArgs(is_grad_enabled_.ptr())) &&
         std::ranges::any_of(tensors, [&](PyObject* tensor) {
           return is_true(PyObject_GetAttr(tensor, requires_grad_name_.ptr()));
         });
}

bool Torch::has_gradient(const std::string& op) const {
  return PySet_Contains(differentiable_.ptr(), nb::str(op.c_str()).ptr()) == 1;
}

DType Torch::autocast_type(bool on_cuda) const {
  if (!is_true(PyObject_CallNoArgs(is_any_autocast_on_.ptr()))) return DType::none;
  return type_with_long_name(nb::str(autocast_type_(on_cuda ? "cuda" : "cpu")).c_str());
}

void Torch::bump_versions(std::span<PyObject* const> tensors) const {
  const nb::object all = nb::steal(PyTuple_New(std::ssize(tensors)));
  if (!all.is_valid()) throw nb::python_error();
  for (int i = 0; i < std::ssize(tensors); ++i)
    PyTuple_SetItem(all.ptr(), i, Py_NewRef(tensors[i]));
  parking_at_exit([&] { increment_version_(all); });
}

Context Torch::context() const {
  uint32_t threads = 0;
  if (thread_count_ == nullptr || thread_count_(&threads) != 0) {
    threads = nb::cast<uint32_t>(get_num_threads_());
  }
  const bool usable = parallel_for_ != nullptr && !forked;
  return {.threads = static_cast<int>(std::clamp<uint32_t>(threads, 1, kMaxThreads)),
          .parallel_for = usable ? run_on_torch : nullptr,
          .pool = parallel_for_};
}

}  // namespace latentops::python
