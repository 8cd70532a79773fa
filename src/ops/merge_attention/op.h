#pragma once

#include <span>

#include "attention/sinks.h"
#include "cuda/queue.h"
#include "latentops/ops.h"

namespace latentops::ops::merge_attention {

using Args = MergeAttentionArgs;

Declaration declare();

// Turns each part's lse into its share of the result, and returns the lse of them all. An infinite
// lse marks an empty part, which has no share: ours are -infinity, and FlashMLA's +infinity.
// The head's sink takes a share too, but is no part of that lse.
double to_shares(std::span<double> lses, Sinks sinks, int64_t head);

void reference(const Args& args);
size_t cpu_workspace(const Args& args, const Context& context);
void run_on_cpu(const Args& args, const Context& context);
void run_on_cuda(const Args& args, cuda::Queue& queue);

}  // namespace latentops::ops::merge_attention
