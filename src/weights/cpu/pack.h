// Packing and unpacking.
#pragma once

#include "latentops/runtime.h"
#include "weights/matrix.h"

namespace latentops::weights {

// What is packed, once it has been checked. Both tensors are [E, rows, columns].
struct Source {
  enum class Kind { floats, gguf, scaled };

  Kind kind;
  Tensor values;
  Tensor scales{};  // of `scaled`
};

// Each thread writes the panels that it will read in a product, so on a machine with several memory
// nodes Linux puts them on that thread's.
void pack(const Source& source, const PackedWeight& packed, const Context& context);

// `out` is fp32 [E, rows, columns].
void unpack(const PackedWeight& packed, const Tensor& out, const Context& context);
// Row t of `out`, which may have any float type, is row ids[t] of one matrix.
void unpack_rows(const PackedWeight& packed, const Tensor& ids, const Tensor& out,
                 const Context& context);

}  // namespace latentops::weights
