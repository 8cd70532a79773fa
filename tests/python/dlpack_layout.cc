// Compiles only if our declarations of DLPack agree with its own header.
#include <dlpack/dlpack.h>

#include <cstddef>

#include "bindings/python/dlpack.h"
#include "latentops/tensor.h"

namespace ours = latentops::dlpack;

#define SAME_FIELD(Ours, our_field, Theirs, their_field)                            \
  static_assert(offsetof(ours::Ours, our_field) == offsetof(Theirs, their_field) && \
                sizeof(ours::Ours{}.our_field) == sizeof(((Theirs*)nullptr)->their_field))

static_assert(sizeof(ours::Tensor) == sizeof(DLTensor));
SAME_FIELD(Tensor, data, DLTensor, data);
SAME_FIELD(Tensor, device_type, DLTensor, device.device_type);
SAME_FIELD(Tensor, device_id, DLTensor, device.device_id);
SAME_FIELD(Tensor, ndim, DLTensor, ndim);
SAME_FIELD(Tensor, code, DLTensor, dtype.code);
SAME_FIELD(Tensor, bits, DLTensor, dtype.bits);
SAME_FIELD(Tensor, lanes, DLTensor, dtype.lanes);
SAME_FIELD(Tensor, shape, DLTensor, shape);
SAME_FIELD(Tensor, strides, DLTensor, strides);
SAME_FIELD(Tensor, byte_offset, DLTensor, byte_offset);
static_assert(offsetof(DLManagedTensor, dl_tensor) == 0);
SAME_FIELD(VersionedTensor, version, DLManagedTensorVersioned, version);
SAME_FIELD(VersionedTensor, flags, DLManagedTensorVersioned, flags);
SAME_FIELD(VersionedTensor, tensor, DLManagedTensorVersioned, dl_tensor);
SAME_FIELD(ExchangeTable, version, DLPackExchangeAPI, header.version);
SAME_FIELD(ExchangeTable, older, DLPackExchangeAPI, header.prev_api);
SAME_FIELD(ExchangeTable, view, DLPackExchangeAPI, dltensor_from_py_object_no_sync);

constexpr bool same(int a, int b) { return a == b; }

static_assert(same(ours::kMajorVersion, DLPACK_MAJOR_VERSION));
static_assert(same(ours::kCpu, kDLCPU) && same(ours::kCuda, kDLCUDA) &&
              same(ours::kPinnedHost, kDLCUDAHost));
using enum latentops::DType;
template <class... Types>
constexpr bool have_code(int code, Types... types) {
  return ((traits_of(types).dlpack_code == code) && ...);
}
static_assert(have_code(kDLInt, int8, int32, int64) && have_code(kDLUInt, uint8) &&
              have_code(kDLFloat, fp16, fp32, fp64) && have_code(kDLBfloat, bf16) &&
              have_code(kDLBool, boolean));
static_assert(have_code(kDLFloat8_e4m3fn, fp8_e4m3fn) && have_code(kDLFloat8_e5m2, fp8_e5m2));
static_assert(same(ours::kReadOnly, DLPACK_FLAG_BITMASK_READ_ONLY) &&
              same(ours::kIsCopy, DLPACK_FLAG_BITMASK_IS_COPIED));
