// All of an MLA layer that lies before and after `mla_attention`. docs/mla-layer.md explains it.
#pragma once

#include <cstdint>
#include <string_view>

#include "latentops/ops.h"

namespace latentops {

// With N as RMSNorm, and R as the rotation:
//
//   q = q_b (N(q_a x) * q_gamma), or q_b x without q_a. Each head has Dn values and then Dk.
//   q_latent = each head's first Dn, times its key projection; q_rope = R(its last Dk)
//   kv_a x goes into the cache, as by cache_write.
struct MlaPrologArgs {
  static constexpr std::string_view kName = "mla_prolog";

  Tensor x{};  // [T, D]
  LatentCache cache{};
  Tensor slots{};  // [T]; a negative entry skips its write
  Tensor cos{};    // [T, Dk]
  Tensor sin{};
  PackedWeight q_a{};   // [Dq, D]; its data may be absent
  Tensor q_gamma{};     // [Dq], with q_a
  PackedWeight q_b{};   // [H * (Dn + Dk), Dq], or without q_a [H * (Dn + Dk), D]
  PackedWeight kv_a{};  // [Dv + Dk, D]
  Tensor kv_gamma{};    // [Dv]
  // [H * R, Dv], where a head's first Dn rows are its key projection. If it `is_split`, H of
  // [Dv, Dn]: those projections transposed, as GGUF keeps them.
  PackedWeight kv_b{};
  int64_t heads = 0;
  bool is_split = false;
  double q_epsilon = 1e-5;
  double kv_epsilon = 1e-5;
  RopeStyle rope = RopeStyle::pairs_to_halves;
  Activations activations = Activations::automatic;
  DType dtype = DType::fp32;  // of the results. mla_attention takes those of a float cache's type.
  Tensor q_latent{};          // [T, H, Dv]
  Tensor q_rope{};            // [T, H, Dk]
};
LATENTOPS_API void mla_prolog(const MlaPrologArgs& args, const Context& context = {});

// out = o (each head of x, times its value projection).
struct MlaEpilogArgs {
  static constexpr std::string_view kName = "mla_epilog";

  Tensor x{};  // [T, H, Dv], from mla_attention
  // [H * R, Dv], or H of [R, Dv]. A head's last Dh rows are its value projection.
  PackedWeight kv_b{};
  PackedWeight o{};  // [D, H * Dh]
  Activations activations = Activations::automatic;
  DType dtype = DType::fp32;  // of the result
  Tensor out{};               // [T, D]
};
LATENTOPS_API void mla_epilog(const MlaEpilogArgs& args, const Context& context = {});

}  // namespace latentops
