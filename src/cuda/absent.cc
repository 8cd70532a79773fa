// Stands in for alarm.cu in a build without CUDA.
#include "latentops/runtime.h"

#ifndef LATENTOPS_HAS_CUDA
void latentops::check_device_errors() {}
#endif
