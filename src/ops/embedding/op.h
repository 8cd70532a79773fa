#pragma once

#include "latentops/ops.h"

namespace latentops::ops::embedding {

Declaration declare();

}  // namespace latentops::ops::embedding
