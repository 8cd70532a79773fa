#pragma once

#include "latentops/ops.h"

namespace latentops::ops::moe {

Declaration declare();
Declaration declare_gated_mlp();

// In both, absent expert_ids send each token to the only expert, with a weight of 1.
size_t cpu_workspace(const MoeArgs& args, const Context& context);
void run_on_cpu(const MoeArgs& args, const Context& context);

inline int64_t top_k_of(const MoeArgs& args) {
  return args.expert_ids ? args.expert_ids.shape[1] : 1;
}

}  // namespace latentops::ops::moe
