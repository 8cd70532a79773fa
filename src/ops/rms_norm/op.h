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

void backward_reference(const Args& args, const Args& grad);
size_t backward_cpu_workspace(const Args& args, const Context& context);
void backward_on_cpu(const Args& args, const Args& grad, const Context& context);
size_t backward_cuda_workspace(const Args& args);
void backward_on_cuda(const Args& args, const Args& grad, cuda::Queue& queue);

}  // namespace latentops::ops::rms_norm
