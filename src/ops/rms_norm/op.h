#pragma once

#include "core/elements.h"
#include "cuda/queue.h"
#include "latentops/ops.h"

namespace latentops::ops::rms_norm {

using Args = RmsNormArgs;

Declaration declare();

// The definition, on one row.
Row normalised(const Row& x, const Row& gamma, double epsilon);

void reference(const Args& args);
size_t cpu_workspace(const Args& args, const Context& context);
void run_on_cpu(const Args& args, const Context& context);
void run_on_cuda(const Args& args, cuda::Queue& queue);

}  // namespace latentops::ops::rms_norm
