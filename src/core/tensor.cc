#include "latentops/tensor.h"

#include "core/check.h"

namespace latentops {

std::string_view name_of(DType type) {
  switch (type) {
    case DType::none: return "no tensor";
    case DType::fp32: return "fp32";
    case DType::fp16: return "fp16";
    case DType::bf16: return "bf16";
    case DType::fp8_e4m3fn: return "fp8_e4m3fn";
    case DType::fp8_e5m2: return "fp8_e5m2";
    case DType::int8: return "int8";
    case DType::int32: return "int32";
    case DType::int64: return "int64";
    case DType::uint8: return "uint8";
    case DType::boolean: return "bool";
  }
  return "an unknown type";
}

std::string_view name_of(DeviceType type) {
  switch (type) {
    case DeviceType::cpu: return "cpu";
    case DeviceType::cuda: return "cuda";
  }
  return "an unknown device";
}

void Dims::refuse_rank(size_t rank) {
  refuse(ErrorKind::value, "[Dims] values", text("at most ", kMaxRank, " axes"), text(rank));
}

Dims dense_strides(const Dims& shape) {
  Dims strides = shape;
  uint64_t stride = 1;  // May wrap; operators refuse such a shape.
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(shape[axis]);
  }
  return strides;
}

Tensor Tensor::slice(int axis, int64_t begin, int64_t end) const {
  if (axis < -rank() || axis >= rank()) {
    refuse(ErrorKind::value, "[slice] axis", text("an axis of ", shape), text(axis));
  }
  if (begin < 0 || begin > end || end > shape[axis]) {
    refuse(ErrorKind::index, "[slice] begin, end", text("a range within 0 to ", shape[axis]),
           text(begin, " to ", end));
  }
  Tensor part = *this;
  part.shape[axis] = end - begin;
  if (data != nullptr && begin > 0 && part.elements() > 0) {
    part.data = static_cast<std::byte*>(data) + begin * strides[axis] * size_of(dtype);
  }
  return part;
}

}  // namespace latentops
