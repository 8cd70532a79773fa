#include "tensors.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <bit>
#include <new>

#include "dlpack.h"
#include "gil.h"

namespace latentops::python {
namespace {

// Set as the module loads, and never freed.
PyTypeObject* ndarray_type = nullptr;
PyObject* types_by_dtype = nullptr;  // saves reading a dtype's name, which is slow

std::string dtype_text(nb::handle object) {
  return nb::hasattr(object, "dtype") ? nb::str(nb::handle(object.attr("dtype"))).c_str()
                                      : "another element type";
}

void set_layout(Tensor& view, int rank, const int64_t* shape, const int64_t* strides) {
  if (rank < 0 || rank > kMaxRank) {
    throw Unusable{ErrorKind::value, "at most " + std::to_string(kMaxRank) + " axes",
                   std::to_string(rank)};
  }
  view.shape.assign(std::span(shape, rank));
  if (strides != nullptr) {
    view.strides.assign(std::span(strides, rank));
  } else {
    view.strides = dense_strides(view.shape);
  }
}

void view_dlpack(nb::handle object, const dlpack::Tensor& given, Tensor& view) {
  const auto* known = std::ranges::find_if(kTypes, [&](const TypeTraits& candidate) {
    return candidate.dlpack_code == given.code && 8 * candidate.bytes == given.bits;
  });
  if (known == kTypes.end() || known->type == DType::none || given.lanes != 1) {
    throw Unusable{ErrorKind::type, "", dtype_text(object)};
  }
  if (given.device_type == dlpack::kCuda || given.device_type == dlpack::kCudaManaged) {
    view.device = {.type = DeviceType::cuda, .index = given.device_id};
  } else if (given.device_type != dlpack::kCpu && given.device_type != dlpack::kPinnedHost) {
    throw Unusable{ErrorKind::type, "device cpu or cuda",
                   "DLPack device type " + std::to_string(given.device_type)};
  }
  view.data = given.data == nullptr ? nullptr : static_cast<char*>(given.data) + given.byte_offset;
  view.dtype = known->type;
  set_layout(view, given.ndim, given.shape, given.strides);
}

// The capsule is never consumed, so it frees what it holds when it dies.
void view_capsule(nb::handle object, nb::handle capsule, Tensor& view) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    void* held = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
    view_dlpack(object, *static_cast<const dlpack::Tensor*>(held), view);
    return;
  }
  const auto* held = static_cast<const dlpack::VersionedTensor*>(
      PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (held == nullptr) throw nb::python_error();
  if (held->version.major != dlpack::kMajorVersion) {
    throw Unusable{ErrorKind::type, "DLPack 1", "DLPack " + std::to_string(held->version.major)};
  }
  view_dlpack(object, held->tensor, view);
  // A write to a copy would be lost.
  view.read_only = (held->flags & (dlpack::kReadOnly | dlpack::kIsCopy)) != 0;
}

nb::handle dlpack_module() {
  static PyObject* module = nullptr;  // Guarded by the GIL, and never freed.
  if (module == nullptr) module = nb::module_::import_("latentops._dlpack").release().ptr();
  return module;
}

DType type_named(const std::string& name) {
  if (type_with_long_name(name) == DType::none) throw Unusable{ErrorKind::type, "", name};
  return type_with_long_name(name);
}

nb::object export_torch(const Torch& torch, nb::handle object, Tensor& view) {
  if (const dlpack::ExchangeTable* table = torch.exchange_table()) {
    dlpack::Tensor borrowed{};
    if (table->view(object.ptr(), &borrowed) != 0) throw nb::python_error();
    view_dlpack(object, borrowed, view);
    return {};
  }
  nb::object exported = torch.to_capsule(object);
  view_capsule(object, exported[0], view);
  const nb::str real_type = exported[1];
  if (nb::len(real_type) > 0) view.dtype = type_named(real_type.c_str());
  return exported;
}

nb::object view_torch(const Torch& torch, nb::handle object, Tensor& view, bool may_be_negated) {
  const auto without_memory = [&] {
    return Unusable{ErrorKind::type, "a tensor with memory of its own", class_name(object), true};
  };
  if (torch.has_own_dispatch(object)) throw without_memory();
  if (may_be_negated && torch.is_negated(object)) {
    throw Unusable{ErrorKind::value, "plain memory (call resolve_neg() first)", "a negated view"};
  }
  // Asking first would slow every call.
  nb::object keep_alive;
  try {
    keep_alive = export_torch(torch, object, view);
  } catch (const nb::python_error&) {
    if (torch.is_abstract(object)) throw without_memory();
    throw;
  }
  if (view.data == nullptr && torch.is_abstract(object)) throw without_memory();
  return keep_alive;
}

DType numpy_type(nb::handle dtype) {
  if (PyObject* seen = PyDict_GetItem(types_by_dtype, dtype.ptr())) {
    return DType{nb::cast<int32_t>(nb::handle(seen))};
  }
  // Another byte order is spelt otherwise, as in ">f4".
  const DType type = type_named(nb::str(dtype).c_str());
  nb::handle{types_by_dtype}[dtype] = static_cast<int32_t>(type);
  return type;
}

// NumPy will not export ml_dtypes' bf16 and fp8 through DLPack, so read the array's own fields.
// They are part of NumPy's C ABI, and the same in versions 1 and 2.
void view_numpy(nb::handle object, Tensor& view) {
  struct Array {
    PyObject head;
    void* data;
    int rank;
    int64_t* shape;
    int64_t* byte_strides;
    PyObject* base;
    PyObject* dtype;
    int flags;
  };
  static_assert(sizeof(Py_intptr_t) == sizeof(int64_t));
  constexpr int kWritable = 0x400;

  const auto& array = *reinterpret_cast<const Array*>(object.ptr());
  view.dtype = numpy_type(array.dtype);
  view.data = array.data;
  view.read_only = (array.flags & kWritable) == 0;
  set_layout(view, array.rank, array.shape, array.byte_strides);
  const int64_t element = size_of(view.dtype);
  for (int axis = 0; axis < array.rank; ++axis) {
    if ((view.strides[axis] & (element - 1)) != 0 && view.shape[axis] > 1) {
      throw Unusable{ErrorKind::value, "strides of whole elements",
                     "a stride of " + std::to_string(view.strides[axis]) + " bytes"};
    }
    view.strides[axis] >>= std::countr_zero(static_cast<uint64_t>(element));
  }
}

}  // namespace

void Unusable::raise(const Call& call, const Argument& argument) const {
  if (expected.empty()) call.refuse(kind, argument, got);
  throw Error(kind, "[" + std::string(call.op().name) + "] " + std::string(argument.name) +
                        ": expected " + expected + ", got " + got);
}

std::string class_name(nb::handle object) { return nb::inst_name(object).c_str(); }

void import_numpy() {
  nb::object ndarray = nb::module_::import_("numpy").attr("ndarray");
  ndarray_type = reinterpret_cast<PyTypeObject*>(ndarray.release().ptr());
  types_by_dtype = nb::dict().release().ptr();
}

nb::handle streams_module() {
  static PyObject* module = nullptr;  // Guarded by the GIL, and never freed.
  if (module == nullptr) module = nb::module_::import_("latentops._streams").release().ptr();
  return module;
}

Viewed view_tensor(nb::handle object, nb::handle first, Tensor& view, bool may_be_negated) {
  if (PyObject_TypeCheck(object.ptr(), ndarray_type)) {
    view_numpy(object, view);
    return {};
  }
  try {
    if (const Torch* torch = Torch::of(object)) {
      return {.torch = torch, .keep_alive = view_torch(*torch, object, view, may_be_negated)};
    }
    if (!nb::hasattr(object, "__dlpack__")) throw Unusable{ErrorKind::type, "", class_name(object)};
    const nb::object exported = parking_at_exit([&] {
      return dlpack_module().attr("export")(object, first, dlpack::kMajorVersion,
                                            dlpack::kMinorVersion);
    });
    Viewed viewed{.keep_alive = exported[0]};
    view_capsule(object, viewed.keep_alive, view);
    view.read_only |= nb::cast<bool>(exported[1]);
    return viewed;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError)) throw;
    const std::string reason = nb::str(error.value()).c_str();
    throw Unusable{ErrorKind::type, "a strided tensor in CPU or CUDA memory",
                   "one that cannot be exported (" + reason.substr(0, reason.find('\n')) + ")"};
  }
}

Tensor view_without_data(const std::string& dtype, std::span<const int64_t> shape) {
  Tensor view;
  view.dtype = type_named(dtype);
  set_layout(view, static_cast<int>(shape.size()), shape.data(), nullptr);
  return view;
}

nb::object new_dlpack_buffer(const TensorSpec& spec) {
  constexpr std::align_val_t kAlignment{256};  // as DLPack asks
  const int64_t element = size_of(spec.dtype);
  const int64_t bytes = Tensor(nullptr, spec.dtype, spec.shape).elements() * element;
  void* data = operator new(bytes, kAlignment);
  const nb::capsule owner(data, [](void* held) noexcept { operator delete(held, kAlignment); });
  std::array<size_t, kMaxRank> shape{};
  std::ranges::copy(spec.shape, shape.begin());
  const nb::dlpack::dtype dtype{traits_of(spec.dtype).dlpack_code,
                                static_cast<uint8_t>(8 * element), 1};
  return nb::ndarray<nb::array_api>(data, spec.shape.rank(), shape.data(), owner, nullptr, dtype,
                                    nb::device::cpu::value)
      .cast();
}

}  // namespace latentops::python
