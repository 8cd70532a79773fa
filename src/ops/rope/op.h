#pragma once

#include <array>

#include "core/elements.h"
#include "cuda/queue.h"
#include "latentops/ops.h"

namespace latentops::ops::rope {

using Args = RopeArgs;

const Operator& definition();

inline constexpr std::array<Choice, 3> kStyles = {{
    {"pairs_to_halves", static_cast<int32_t>(RopeStyle::pairs_to_halves)},
    {"halves", static_cast<int32_t>(RopeStyle::halves)},
    {"pairs", static_cast<int32_t>(RopeStyle::pairs)},
}};

// The definition, on one row. It is cut into groups of `group` values, each rotated alone. Values
// past the end of `cos` are left as they are.
Row rotated(const Row& x, const Row& cos, const Row& sin, RopeStyle style, int64_t group);

void check_even_width(std::string_view name, const Tensor& tensor);

void reference(const Args& args);
size_t cpu_workspace(const Args& args, int threads);
void run_on_cpu(const Args& args, const Context& context);
void run_on_cuda(const Args& args, cuda::Queue& queue);

}  // namespace latentops::ops::rope
