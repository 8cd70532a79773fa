#include "kit.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "gil.h"
#include "latentops/check.h"
#include "latentops/profile.h"
#include "latentops/tiling.h"

namespace latentops::python {
namespace {

namespace nb = nanobind;

// Paths cross as bytes, so that any file can be named.
std::string path_in(const nb::bytes& path) { return {path.c_str(), path.size()}; }

// The fields of a latentops.Tile for each.
nb::list describe_tiling(std::string_view op) {
  nb::list described;
  for (const TileSetting& tile : tiling(op))
    described.append(nb::make_tuple(tile.name, tile.size, tile.source, tile.standard,
                                    tile.candidates, tile.changes_bits));
  return described;
}

// The fields of a latentops.ProfiledCall for each.
nb::list describe_calls(const Profile& profile) {
  nb::list described;
  for (const ProfiledCall& call : without_gil([&] { return profile.calls(); })) {
    const nb::dict tensors;
    for (const auto& [name, dtype, shape] : call.tensors)
      tensors[nb::cast(name)] = nb::make_tuple(
          name_of(dtype), nb::tuple(nb::cast(std::vector(shape.begin(), shape.end()))));
    described.append(nb::make_tuple(call.op, lenient_text(call.kernel), tensors, text(call.device),
                                    call.threads, call.start, call.seconds, call.idle_before,
                                    call.bytes, call.operations, call.bandwidth, call.peak,
                                    call.share(), call.is_bound_by_memory() ? "bandwidth" : "peak",
                                    call.instructions_per_cycle));
  }
  return described;
}

}  // namespace

nb::object lenient_text(std::string_view words) {
  const char* const first = words.data();
  nb::object decoded =
      nb::steal(PyUnicode_DecodeUTF8(first, std::ssize(words), "backslashreplace"));
  if (!decoded.is_valid()) throw nb::python_error();
  return decoded;
}

void bind_kit(nb::module_& module) {
  module.def("load_plugin", [](const nb::bytes& path, bool replace) {
    return load_plugin(path_in(path), replace);
  });

  module.def("tiling", describe_tiling);
  module.def("set_tile", set_tile);
  module.def("load_tuning", load_tuning);
  // It may wait for another process.
  module.def("save_tuning", [](const std::string& op) { without_gil([&] { save_tuning(op); }); });
  module.def("tuning_path", [] {
    const std::string path = tuning_path();
    return nb::bytes(path.data(), path.size());
  });

  module.attr("STANDARD_CALLS") = Profile::kStandardCalls;
  module.attr("MOST_CALLS") = Profile::kMostCalls;
  nb::class_<Profile>(module, "Profile")
      .def(nb::init<int64_t>())
      .def("stop", &Profile::stop)
      .def("dropped", &Profile::dropped)
      .def("calls", describe_calls)
      .def("table",
           [](const Profile& profile, bool each_call) {
             return lenient_text(without_gil([&] { return profile.table(each_call); }));
           })
      .def("save", [](const Profile& profile, const nb::bytes& path) {
        without_gil([&, file = path_in(path)] { profile.save(file); });
      });
}

}  // namespace latentops::python
