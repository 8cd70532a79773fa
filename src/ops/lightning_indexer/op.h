#pragma once

#include "attention/attention.h"
#include "cuda/queue.h"
#include "latentops/ops.h"

namespace latentops::ops::lightning_indexer {

using Args = LightningIndexerArgs;

Declaration declare();

Scoring scoring_of(const Args& args);

void reference(const Args& args);
size_t cpu_workspace(const Args& args, const Context& context);
void run_on_cpu(const Args& args, const Context& context);
size_t cuda_workspace(const Args& args);
void run_on_cuda(const Args& args, cuda::Queue& queue);

}  // namespace latentops::ops::lightning_indexer
