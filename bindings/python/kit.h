// Plug-ins, tile sizes and the profiler.
#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

namespace latentops::python {

void bind_kit(nanobind::module_& module);

// For a plug-in's words, which need not be UTF-8.
nanobind::object lenient_text(std::string_view words);

}  // namespace latentops::python
