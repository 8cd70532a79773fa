#pragma once

#include "cuda/queue.h"
#include "latentops/ops.h"

namespace latentops::ops::sigmoid {

using Args = SigmoidArgs;

Declaration declare();

void run_on_cuda(const Args& args, cuda::Queue& queue);
void backward_on_cuda(const Args& args, const Args& grad, cuda::Queue& queue);

}  // namespace latentops::ops::sigmoid
