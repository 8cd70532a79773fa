#include "tables.h"

#include <nanobind/stl/string_view.h>

#include <span>

#include "core/formats.h"
#include "weights/formats.h"

namespace latentops::python {

void bind_tables(nanobind::module_& module) {
  const nanobind::dict types;
  for (const TypeTraits& type : std::span(kTypes).subspan(1)) {
    const nanobind::dict traits;
    traits["long_name"] = type.long_name;
    traits["bytes"] = type.bytes;
    types[nanobind::cast(type.name)] = traits;
  }
  module.attr("TYPES") = types;

  // Plain numbers rather than functions, since torch.compile has to trace their use.
  const nanobind::dict formats;
  for (const RowFormat& format : std::span(kRowFormats).subspan(1)) {
    const nanobind::dict traits;
    traits["latent"] = name_of(format.latent);
    traits["rope_bytes"] = format.rope == DType::none ? 0 : size_of(format.rope);
    traits["group_width"] = format.group_width;
    traits["group_bytes"] = bytes_of_values(format.latent, format.group_width);
    traits["scale_bytes"] = size_of(format.scale);
    // The tail's values are bf16, so each takes one byte more than `group_bytes` counts.
    traits["tail_bytes"] = format.bf16_tail;
    traits["is_planar"] = format.is_planar;
    formats[nanobind::cast(format.name)] = traits;
  }
  module.attr("FORMATS") = formats;

  const nanobind::dict blocks;
  for (const weights::Format& format : weights::kFormats) {
    if (format.gguf_bytes > 0)
      blocks[nanobind::cast(format.name)] =
          nanobind::make_tuple(format.column_step(), format.gguf_bytes);
  }
  module.attr("GGUF_BLOCKS") = blocks;
}

}  // namespace latentops::python
