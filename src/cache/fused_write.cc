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

// As if no token were skipped.
Cost cost_of(const FusedWrite& write) {
  int64_t bytes = write.key_part.stored_bytes() + write.latent_part.stored_bytes();
  for (const TokenRows* rows : {&write.normed, &write.rotary, &write.value, &write.cos, &write.sin,
                                &write.key_out, &write.latent_out}) {
    bytes += rows->width * size_of(rows->type);
  }
  const int64_t operations =
      (write.gamma != nullptr ? 4 * write.normed.width : 0) + 3 * write.cos.width;
  const auto rows = static_cast<double>(write.tokens() * write.heads);
  return {rows * static_cast<double>(operations), rows * static_cast<double>(bytes)};
}

}  // namespace latentops
