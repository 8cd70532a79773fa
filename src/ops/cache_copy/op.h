#pragma once

#include "latentops/ops.h"

namespace latentops::ops::cache_copy {

using Args = CacheCopyArgs;

const Operator& definition();

void reference(const Args& args);
size_t cpu_workspace(const Args& args, int threads);
void run_on_cpu(const Args& args, const Context& context);

}  // namespace latentops::ops::cache_copy
