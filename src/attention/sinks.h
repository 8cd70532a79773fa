// Attention sinks: a further score for each head, which takes a share of the softmax and has no
// value. out = sum(e^score * value) / (sum(e^score) + e^sink).
#pragma once

#include <cstdint>

#include "latentops/anywhere.h"
#include "latentops/check.h"
#include "latentops/schema.h"

namespace latentops {

// Plain data, so a device kernel can take it.
struct Sinks {
  const float* data = nullptr;  // null for none
  int64_t stride = 0;

  static Sinks of(const Tensor& sinks) {
    return sinks ? Sinks{static_cast<const float*>(sinks.data), sinks.strides[0]} : Sinks{};
  }

  LATENTOPS_ANYWHERE explicit operator bool() const { return data != nullptr; }
  LATENTOPS_ANYWHERE float operator[](int64_t head) const { return data[head * stride]; }
};

template <class Args>
void add_sinks(Schema<Args>& schema) {
  schema.optional_input("sinks", schema.args.sinks, kFp32Only);
  schema.autocast(Autocast::fp32, schema.args.sinks);
}

inline void check_sinks(const Tensor& sinks, int64_t heads) {
  if (sinks) check_shape("sinks", sinks, {heads});
}

}  // namespace latentops
