#pragma once

#include <array>
#include <vector>

#include "core/elements.h"
#include "cuda/queue.h"
#include "latentops/anywhere.h"
#include "latentops/ops.h"

namespace latentops::ops::rope {

using Args = RopeArgs;

Declaration declare();

inline constexpr std::array<Choice, 3> kStyles = {{
    {"pairs_to_halves", static_cast<int32_t>(RopeStyle::pairs_to_halves)},
    {"halves", static_cast<int32_t>(RopeStyle::halves)},
    {"pairs", static_cast<int32_t>(RopeStyle::pairs)},
}};

// Pair i of a group is read from (a, b), and written to (p, q).
struct Pair {
  int64_t a, b, p, q;
};

LATENTOPS_ANYWHERE constexpr Pair pair_of(RopeStyle style, int64_t first, int64_t i, int64_t half) {
  const bool reads_pairs = style != RopeStyle::halves;
  const bool writes_pairs = style == RopeStyle::pairs;
  return {first + (reads_pairs ? 2 * i : i), first + (reads_pairs ? 2 * i + 1 : half + i),
          first + (writes_pairs ? 2 * i : i), first + (writes_pairs ? 2 * i + 1 : half + i)};
}

// `positions` with axes of size 1 after its own, so that it broadcasts against x as rows of one
// value. It is absent if they are.
Tensor positions_as_rows(const Args& args);

// The gradient of cos or of sin. Run r is `repeats` rows of these views, from r * repeats. Row r of
// `out` sums over run r, or with `positions`, over each run whose entry there is r.
struct AngleGradient {
  Tensor out;
  bool is_sin;
  Tensor x;
  Tensor grad;
  int64_t repeats;
  Tensor positions;
};

// Those that are wanted, and not empty.
std::vector<AngleGradient> angle_gradients(const Args& args, const Args& grad);

// The definition, on one row. It is cut into groups of `group` values, each rotated alone. Values
// past the end of `cos` are left as they are.
Row rotated(const Row& x, const Row& cos, const Row& sin, RopeStyle style, int64_t group);

void check_even_width(std::string_view name, const Tensor& tensor);

void reference(const Args& args);
size_t cpu_workspace(const Args& args, const Context& context);
void run_on_cpu(const Args& args, const Context& context);
void run_on_cuda(const Args& args, cuda::Queue& queue);

void backward_reference(const Args& args, const Args& grad);
size_t backward_cpu_workspace(const Args& args, const Context& context);
void backward_on_cpu(const Args& args, const Args& grad, const Context& context);
void backward_on_cuda(const Args& args, const Args& grad, cuda::Queue& queue);

}  // namespace latentops::ops::rope
