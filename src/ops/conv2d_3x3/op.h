#pragma once

#include <string>

#include "cpu/isa.h"
#include "latentops/ops.h"
#include "ops/conv2d_3x3/kernels.h"

namespace latentops::ops::conv2d_3x3 {

namespace conv = cpu::conv;
using Args = Conv2d3x3Args;

Declaration declare();
Declaration declare_pack();

inline bool is_packed(const Tensor& weight) { return weight.rank() == 3; }

// Of the result, on axis 1 or 2.
inline int64_t side_of(const Args& args, int axis) {
  return args.x.shape[axis] + 2 * args.padding - 2;
}

// Of 4 x 4 pixels, in the whole batch's result.
int64_t tiles_of(const Args& args);

conv::Form choose_form(const Args& args, const cpu::Level& level);
std::string why_the_host_is_faster(const Args& args, const Site& site);

// Whether packed weights would make such calls enough faster to be worth four times the memory. It
// takes unpacked weights, and reads only types and shapes.
bool repays_packing(const Args& args);

void reference(const Args& args);
size_t cpu_workspace(const Args& args, const Context& context);
void run_on_cpu(const Args& args, const Context& context);

}  // namespace latentops::ops::conv2d_3x3
