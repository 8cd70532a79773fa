#pragma once

#include "latentops/registry.h"

namespace latentops {

// The operator <name>_backward, which refers to `op`. Its arguments are, in order:
//
//   grad, or grad_<output> for each floating-point output if there are several
//   the saved tensors, and the options
//   wants_<input> for each gradient, if there are several
//   the arguments that are newer than op's release
//   the outputs grad_<input>
//
// Its struct is two of op's, for the values and their gradients, and then those flags.
Declaration backward_of(const Operator& op);

}  // namespace latentops
