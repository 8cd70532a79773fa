// The fused write: normalise, rotate, encode and store. Every operator that writes a cache is a
// spelling of this one, and fills in a FusedWrite from arguments that it has checked.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/queue.h"
#include "latentops/ops.h"
#include "latentops/schema.h"
#include "rows/layout.h"

namespace latentops {

// A row for each (batch, head, token). Strides are in bytes, and 0 where the rows broadcast.
struct TokenRows {
  std::byte* data = nullptr;
  DType type = DType::none;  // none for an absent operand
  int64_t width = 0;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t token_stride = 0;
  int64_t value_stride = 0;

  // From [B, N, S, width].
  static TokenRows by_batch(const Tensor& tensor);
  // From [T, width] or [T, 1, width], as one batch of one head.
  static TokenRows by_token(const Tensor& tensor);

  constexpr explicit operator bool() const { return type != DType::none; }

  constexpr TokenRows columns(int64_t first, int64_t count) const {
    TokenRows part = *this;
    if (data != nullptr && count > 0) part.data += first * value_stride;
    part.width = count;
    return part;
  }

  constexpr std::byte* row(int64_t batch, int64_t head, int64_t token) const {
    return data + batch * batch_stride + head * head_stride + token * token_stride;
  }
};

// What an index's entries mean. A negative one always means "do not write".
enum class Indexing {
  slot,           // one a token: its slot
  row_of_batch,   // one a token: a row of the page that has its batch's number
  page_of_block,  // one for each page_size tokens of a sequence: any slot of their page
};

struct FusedWrite {
  int64_t batches = 0;
  int64_t heads = 0;
  int64_t length = 0;  // tokens in each batch

  // Without `value`:  key_part = rotate(rotary),  latent_part = norm(normed).
  // With it:          key_part = norm(normed), its start rotated,  latent_part = value.
  // With no key_part: latent_part = norm(normed), its end rotated.
  TokenRows normed{};
  TokenRows rotary{};
  TokenRows value{};

  const Tensor* gamma = nullptr;  // null for no norm
  double epsilon = 0;
  TokenRows cos{};  // absent for no rotation
  TokenRows sin{};
  const Tensor* positions = nullptr;  // each token's row of cos and sin, in a single batch
  int64_t position_count = 0;         // how many rows those have
  RopeStyle style = RopeStyle::pairs_to_halves;
  int64_t rotary_group = 0;  // each run of this many values is rotated as a row of its own

  const Tensor* index = nullptr;
  const char* index_name = "slots";
  Indexing indexing = Indexing::slot;
  RowSource key_part{};
  RowSource latent_part{};

  // Optional copies of every token's two rows, never quantised.
  TokenRows key_out{};
  TokenRows latent_out{};

  constexpr bool rotates_latent() const { return key_part.width == 0 && cos.width > 0; }
  constexpr int64_t tokens() const { return batches * length; }
};

namespace cpu {

size_t fused_write_workspace(const FusedWrite& write, int threads);
void fused_write(const FusedWrite& write, const Context& context);

}  // namespace cpu

namespace cuda {
void fused_write(const FusedWrite& write, Queue& queue);
}

Cost cost_of(const FusedWrite& write);

// Gives an operator the fused write as its kernel on every back end.
template <auto kAsWrite, class Args>
void add_fused_write_kernels(Schema<Args>& schema) {
  schema.cost([](const Args& args) { return cost_of(kAsWrite(args)); });
  schema.kernel(
      DeviceType::cpu,
      [](const Args& args, const Context& context) { cpu::fused_write(kAsWrite(args), context); },
      [](const Args& args, const Context& context) {
        return cpu::fused_write_workspace(kAsWrite(args), context.threads);
      });
#ifdef LATENTOPS_HAS_CUDA
  cuda::add_kernel(schema, [](const Args& args, cuda::Queue& queue) {
    cuda::fused_write(kAsWrite(args), queue);
  });
#endif
}

}  // namespace latentops
