// What is kept of a call until someone asks for the figures.
#pragma once

#include <memory>
#include <vector>

#include "core/operator.h"
#include "cuda/clock.h"
#include "latentops/profile.h"

namespace latentops {

struct Record {
  // Its start is on the steady clock. It lacks the ceilings and the gap, and on a GPU its times.
  ProfiledCall call;
  bool in_bf16 = false;
  std::shared_ptr<const cuda::Interval> interval{};
};

double steady_seconds();

// Runs the kernel, and measures it. A call that a CUDA graph captures does not run, and gives null.
std::shared_ptr<const Record> run_and_record(const CheckedCall& call);

// In order of their starts, which count from `origin`.
std::vector<ProfiledCall> completed(const std::vector<std::shared_ptr<const Record>>& records,
                                    double origin);

}  // namespace latentops
