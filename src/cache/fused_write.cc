#include "cache/fused_write.h"

#include "core/walk.h"

namespace latentops {

TokenRows TokenRows::by_batch(const Tensor& tensor) {
  if (!tensor) return {};
  return {.data = static_cast<std::byte*>(tensor.data),
          .type = tensor.dtype,
          .width = tensor.shape[-1],
          .batch_stride = byte_stride(tensor, -4),
          .head_stride = byte_stride(tensor, -3),
          .token_stride = byte_stride(tensor, -2),
          .value_stride = byte_stride(tensor, -1)};
}

TokenRows TokenRows::by_token(const Tensor& tensor) {
  if (!tensor) return {};
  return {.data = static_cast<std::byte*>(tensor.data),
          .type = tensor.dtype,
          .width = tensor.shape[-1],
          .token_stride = byte_stride(tensor, -tensor.rank()),
          .value_stride = byte_stride(tensor, -1)};
}

}  // namespace latentops
