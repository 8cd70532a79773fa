#include "latentops/latentops.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <cstring>
#include <exception>
#include <new>
#include <system_error>

#include "core/out_of_memory.h"
#include "latentops/check.h"
#include "latentops/registry.h"
#include "latentops/runtime.h"
#include "latentops/tiling.h"

namespace latentops {
namespace {

static_assert(LATENTOPS_MAX_RANK == kMaxRank);
static_assert(DType{LATENTOPS_NONE} == DType::none && DType{LATENTOPS_FP32} == DType::fp32 &&
              DType{LATENTOPS_FP16} == DType::fp16 && DType{LATENTOPS_BF16} == DType::bf16 &&
              DType{LATENTOPS_FP8_E4M3FN} == DType::fp8_e4m3fn &&
              DType{LATENTOPS_FP8_E5M2} == DType::fp8_e5m2 &&
              DType{LATENTOPS_INT8} == DType::int8 && DType{LATENTOPS_INT32} == DType::int32 &&
              DType{LATENTOPS_INT64} == DType::int64 && DType{LATENTOPS_UINT8} == DType::uint8 &&
              DType{LATENTOPS_BOOL} == DType::boolean && DType{LATENTOPS_FP64} == DType::fp64);
static_assert(ErrorKind{LATENTOPS_TYPE_ERROR} == ErrorKind::type &&
              ErrorKind{LATENTOPS_VALUE_ERROR} == ErrorKind::value &&
              ErrorKind{LATENTOPS_INDEX_ERROR} == ErrorKind::index &&
              ErrorKind{LATENTOPS_INTERNAL_ERROR} == ErrorKind::plugin &&
              ErrorKind{LATENTOPS_DEVICE_ERROR} == ErrorKind::device);
static_assert(DeviceType{LATENTOPS_CPU} == DeviceType::cpu &&
              DeviceType{LATENTOPS_CUDA} == DeviceType::cuda);
static_assert(Role{LATENTOPS_ROLE_INPUT} == Role::input &&
              Role{LATENTOPS_ROLE_UPDATED} == Role::updated &&
              Role{LATENTOPS_ROLE_OUTPUT} == Role::output &&
              Role{LATENTOPS_ROLE_REAL} == Role::real &&
              Role{LATENTOPS_ROLE_INTEGER} == Role::integer &&
              Role{LATENTOPS_ROLE_FLAG} == Role::flag &&
              Role{LATENTOPS_ROLE_CHOICE} == Role::choice);

// Of fixed size, so that reporting a lack of memory needs none.
thread_local std::array<char, 2048> last_error{};

latentops_status report(latentops_status status, std::string_view message) {
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return status;
}

template <class Body>
latentops_status guarded(Body body) {
  try {
    body();
    return LATENTOPS_OK;
  } catch (const Error& error) {
    return report(static_cast<latentops_status>(error.kind()), error.what());
  } catch (const std::system_error& error) {
    return report(LATENTOPS_VALUE_ERROR, error.what());
  } catch (const OutOfMemory& error) {
    return report(LATENTOPS_OUT_OF_MEMORY, error.what());
  } catch (const std::bad_alloc&) {
    return report(LATENTOPS_OUT_OF_MEMORY, "[latentops] out of memory");
  } catch (const std::exception& error) {
    return report(LATENTOPS_INTERNAL_ERROR, error.what());
  } catch (...) {
    return report(LATENTOPS_INTERNAL_ERROR, "[latentops] an unknown exception");
  }
}

template <class T>
T* not_null(T* pointer, std::string_view name) {
  if (pointer == nullptr) refuse(ErrorKind::value, text("[latentops] ", name), "a pointer", "NULL");
  return pointer;
}

Tensor view_of(const Operator& op, const Argument& argument, const latentops_tensor* given) {
  if (given == nullptr) return {};
  const auto refuse_it = [&](ErrorKind kind, std::string_view expected, std::string_view got) {
    refuse(kind, text("[", op.name, "] ", argument.name), expected, got);
  };
  if (given->dtype == LATENTOPS_NONE) refuse_it(ErrorKind::type, "a dtype", "LATENTOPS_NONE");
  if (given->rank < 0 || given->rank > kMaxRank) {
    refuse_it(ErrorKind::value, text("0 to ", kMaxRank, " axes"), text(given->rank));
  }
  if (given->rank > 0 && given->shape == nullptr) refuse_it(ErrorKind::value, "a shape", "NULL");
  if ((given->flags & ~uint64_t{LATENTOPS_READ_ONLY}) != 0) {
    refuse_it(ErrorKind::value, "flags of 0 or LATENTOPS_READ_ONLY", text(given->flags));
  }
  const auto dims = [&](const int64_t* values) { return Dims(std::span(values, given->rank)); };
  const Dims shape = dims(given->shape);
  Tensor view(given->data, DType{given->dtype}, shape,
              given->strides == nullptr ? dense_strides(shape) : dims(given->strides));
  view.device = {.type = DeviceType{given->device}, .index = given->device_index};
  view.read_only = (given->flags & LATENTOPS_READ_ONLY) != 0;
  return view;
}

Call make_call(const char* name, const latentops_arg* args, size_t count) {
  const Operator& op = find_operator(not_null(name, "op"));
  Call call(op);
  std::bitset<kMaxArguments> given;
  for (size_t i = 0; i < count; ++i) {
    const latentops_arg& arg = not_null(args, "args")[i];
    const Argument& argument = op.argument(not_null(arg.name, "an argument's name"));
    auto seen = given[&argument - op.arguments.data()];
    if (seen) refuse(ErrorKind::value, text("[", op.name, "] ", arg.name), "one value", "two");
    seen = true;
    switch (arg.kind) {
      case LATENTOPS_TENSOR:
        call.set_tensor(argument, view_of(op, argument, arg.value.tensor));
        break;
      case LATENTOPS_REAL: call.set_real(argument, arg.value.real); break;
      case LATENTOPS_INTEGER: call.set_integer(argument, arg.value.integer); break;
      case LATENTOPS_TEXT: call.set_text(argument, not_null(arg.value.text, arg.name)); break;
      default: call.refuse(ErrorKind::type, argument, text("a value of kind ", arg.kind));
    }
  }
  return call;
}

// The caller's header may be older or newer than ours. Fields that it lacks are zero, and those
// that we lack must be.
latentops_context known_fields(const latentops_context* given) {
  constexpr size_t kSmallest = 48;
  constexpr size_t kLargest = 4096;
  if (given->size < kSmallest || given->size > kLargest) {
    refuse(ErrorKind::value, "[latentops] context.size", "sizeof(latentops_context)",
           text(given->size));
  }
  latentops_context known{};
  const std::span bytes(reinterpret_cast<const std::byte*>(given), given->size);
  const size_t shared = std::min(bytes.size(), sizeof known);
  std::memcpy(&known, given, shared);
  if (std::ranges::any_of(bytes.subspan(shared), [](std::byte b) { return b != std::byte{0}; })) {
    refuse(ErrorKind::value, "[latentops] context", text("only the fields of version ", version()),
           "a later one that is set");
  }
  return known;
}

Context context_of(const latentops_context* given) {
  if (given == nullptr) return {};
  const latentops_context known = known_fields(given);
  auto* workspace = static_cast<std::byte*>(known.workspace);
  return {.workspace = {workspace, workspace == nullptr ? 0 : known.workspace_size},
          .threads = known.threads,
          .parallel_for = known.parallel_for,
          .pool = known.pool,
          .reference = known.reference != 0,
          .stream = known.stream};
}

// The library's names all end in a zero.
const char* c_text(std::string_view name) { return name.begin(); }

}  // namespace
}  // namespace latentops

using namespace latentops;

latentops_status latentops_call(const char* op, const latentops_arg* args, size_t count,
                                const latentops_context* context) {
  return guarded([&] {
    const Call call = make_call(op, args, count);
    call.op().run(call.args(), context_of(context));
  });
}

latentops_status latentops_output_spec(const char* op, const latentops_arg* args, size_t count,
                                       const char* output, latentops_tensor_spec* spec) {
  return guarded([&] {
    const Call call = make_call(op, args, count);
    const Argument& argument = call.op().argument(not_null(output, "output"));
    if (argument.role != Role::output) {
      refuse(ErrorKind::value, text("[", op, "] output"), "the name of an output",
             in_quotes(output));
    }
    const auto position =
        std::ranges::count(call.op().arguments.data(), &argument, Role::output, &Argument::role);
    const TensorSpec found = call.op().output_specs(call.args())[position];
    *not_null(spec, "spec") = {static_cast<int32_t>(found.dtype), found.shape.rank(), {}};
    std::ranges::copy(found.shape, spec->shape);
  });
}

latentops_status latentops_workspace_size(const char* op, const latentops_arg* args, size_t count,
                                          const latentops_context* context, size_t* bytes) {
  return guarded([&] {
    const Call call = make_call(op, args, count);
    *not_null(bytes, "bytes") = call.op().workspace_size(call.args(), context_of(context));
  });
}

latentops_status latentops_check_device_errors(void) { return guarded(check_device_errors); }

const char* latentops_last_error(void) { return last_error.data(); }

latentops_status latentops_operator_at(size_t position, const char** name) {
  return guarded([&] {
    const auto all = list_operators();
    *not_null(name, "name") = position < all.size() ? c_text(all[position]->name) : nullptr;
  });
}

latentops_status latentops_argument_at(const char* op, size_t position, const char** name,
                                       int32_t* role) {
  return guarded([&] {
    const auto& arguments = find_operator(not_null(op, "op")).arguments;
    *not_null(name, "name") = nullptr;
    if (position >= arguments.size()) return;
    *not_null(role, "role") = static_cast<int32_t>(arguments[position].role);
    *name = c_text(arguments[position].name);
  });
}

const char* latentops_version(void) { return c_text(version()); }

latentops_status latentops_num_threads(int32_t* threads) {
  return guarded([&] { *not_null(threads, "threads") = num_threads(); });
}

latentops_status latentops_set_num_threads(int32_t threads) {
  return guarded([&] { set_num_threads(threads); });
}

latentops_status latentops_isa(const char** name) {
  return guarded([&] { *not_null(name, "name") = c_text(isa()); });
}

latentops_status latentops_set_max_isa(const char* name) {
  return guarded([&] { set_max_isa(not_null(name, "name")); });
}

latentops_status latentops_set_streaming(const char* policy) {
  return guarded([&] { set_streaming(not_null(policy, "policy")); });
}

latentops_status latentops_set_tile(const char* op, const char* tile, int64_t size) {
  return guarded([&] { set_tile(not_null(op, "op"), not_null(tile, "tile"), size); });
}

latentops_status latentops_load_plugin(const char* path, int32_t replace) {
  return guarded([&] { load_plugin(not_null(path, "path"), replace != 0); });
}
