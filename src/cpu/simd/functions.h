// Reals and their functions, for the library's own vector kernels.
#pragma once

#include "core/functions.h"
#include "cpu/simd/simd.h"
#include "latentops/simd/runs.h"
