#include "cache/latent_cache.h"

#include <algorithm>

#include "cache/checks.h"
#include "latentops/check.h"
#include "latentops/numbers.h"

namespace latentops {
namespace {

// The CPU's decoders take rows with byte scales in whole steps of this many values.
constexpr int64_t kLeastLatentStep = 32;

// Each is followed by a comma.
std::string names_of_quantised_formats() {
  std::string names;
  for (const RowFormat& format : kRowFormats)
    if (is_quantised(format.latent) || format.has_scales()) names += text(format.name, ", ");
  return names;
}

bool has_scales(const LatentCache& cache) { return row_format(cache.format).has_scales(); }

std::string_view format_name(const LatentCache& cache) { return row_format(cache.format).name; }

int64_t last_size(const Tensor& tensor) { return tensor.rank() == 0 ? 0 : tensor.shape[-1]; }

// The type of the values that a tensor of the cache holds.
DType stored_type(const LatentCache& cache, const Tensor& tensor) {
  return cache.format == CacheFormat::automatic ? tensor.dtype : row_format(cache.format).latent;
}

void check_pages(const CacheNames& names, const LatentCache& cache, Named part) {
  const Tensor& tensor = part.tensor;
  if (tensor.rank() != 3 && (tensor.rank() != 4 || tensor.shape[2] != 1)) {
    refuse(ErrorKind::value, part.name, "shape [pages, P, D] or [pages, P, 1, D]",
           text(tensor.shape));
  }
  const Dims& first = cache.latent.shape;
  if (tensor.shape[0] != first[0] || tensor.shape[1] != first[1]) {
    refuse(ErrorKind::value, part.name,
           text(first[0], " pages of ", first[1], " rows, as ", names.latent), text(tensor.shape));
  }
  const DType stored = stored_type(cache, tensor);
  if (stored == DType::uint8 && !has_scales(cache)) {
    refuse(ErrorKind::value, names.format,
           text("one of ", names_of_quantised_formats(), "to say what uint8 rows hold"), "none");
  }
  const bool is_raw = has_scales(cache) ? size_of(tensor.dtype) == 1
                                        : tensor.dtype == DType::uint8 && is_quantised(stored);
  if (tensor.dtype != stored && !is_raw) {
    refuse(ErrorKind::type, part.name,
           text(has_scales(cache) ? DType::uint8 : stored, " for format ", format_name(cache)),
           text(tensor.dtype));
  }
  if (cache.layout == PageLayout::nz && !has_scales(cache)) check_nz(part);
}

void check_scaled_rows(const CacheNames& names, const LatentCache& cache) {
  const auto refuse_it = [&](std::string_view name, std::string_view expected, const auto& got) {
    refuse(ErrorKind::value, name, text(expected, " for format ", format_name(cache)), text(got));
  };
  if (cache.rope) refuse_it(names.rope, "none", "a tensor");
  if (cache.layout != PageLayout::nd) refuse_it(names.layout, "nd", "nz");
  const RowFormat& format = row_format(cache.format);
  const int64_t step = std::max(format.group_width, kLeastLatentStep);
  if (cache.latent_dim % step != 0)
    refuse_it(names.latent_dim, text("a multiple of ", step), cache.latent_dim);
  const int64_t before_rope = format.rope_offset(cache.latent_dim);
  const int64_t bytes = cache.latent.shape[-1];
  if (format.rope == DType::none) {
    if (bytes != before_rope)
      refuse_it(names.latent, text("rows of ", before_rope, " bytes"), bytes);
  } else if (bytes < before_rope || bytes % size_of(format.rope) != 0) {
    refuse_it(names.latent,
              text("rows of ", before_rope, " + ", size_of(format.rope), " * Dk bytes"), bytes);
  }
  if (format.is_planar)
    check_dense_pages({names.latent, cache.latent}, text("format ", format.name));
}

void check_whole_rows(const CacheNames& names, const LatentCache& cache) {
  const int64_t width = cache.latent.shape[-1];
  if (cache.latent_dim > width) {
    refuse(ErrorKind::value, names.latent_dim, text("at most the rows' width, ", width),
           text(cache.latent_dim));
  }
  const int64_t chunk = kNzChunkBytes / size_of(cache.latent.dtype);
  if (cache.layout == PageLayout::nz && cache.latent_dim % chunk != 0) {
    refuse(ErrorKind::value, names.latent_dim, text("a multiple of ", chunk, " for NZ"),
           text(cache.latent_dim));
  }
}

void check_all_scales(const CacheNames& names, const LatentCache& cache) {
  const Named latent_scale{names.latent_scale, cache.latent_scale};
  const Named latent_offset{names.latent_offset, cache.latent_offset};
  const Named rope_scale{names.rope_scale, cache.rope_scale};
  const Named rope_offset{names.rope_offset, cache.rope_offset};
  const Named dequant{names.dequant_scale, cache.dequant_scale};
  const DType latent = stored_type(cache, cache.latent);
  const DType rope = cache.rope ? stored_type(cache, cache.rope) : latent;
  const auto refuse_if_given = [&](Named table, std::string_view why) {
    if (table.tensor) refuse(ErrorKind::value, table.name, text("none, as ", why), "a tensor");
  };
  if (has_scales(cache) || dequant.tensor) {
    const auto* why =
        has_scales(cache) ? "the rows hold their own scales" : "dequant_scale is given";
    for (const Named& table : {latent_scale, latent_offset, rope_scale, rope_offset})
      refuse_if_given(table, why);
    if (has_scales(cache)) return refuse_if_given(dequant, why);
    if (!is_quantised(latent) || !is_quantised(rope))
      refuse_if_given(dequant, "the cache is not 8-bit");
    if (dequant.tensor.elements() == 1) return;
    refuse(ErrorKind::value, dequant.name, "1 element", text(dequant.tensor.elements()));
  }
  if (!cache.rope && is_quantised(latent) && !cache.latent_scale) {
    refuse(ErrorKind::value, dequant.name, text("a scale, as the rows are ", latent), "none");
  }
  check_scales(names.latent, latent, latent_width(cache), latent_scale, latent_offset, 1);
  if (rope_width(cache) > 0)
    check_scales(names.rope, rope, rope_width(cache), rope_scale, rope_offset, 1);
}

CacheLayout layout_of(const LatentCache& cache, const Tensor& tensor) {
  const Tensor pages = tensor.rank() == 4 ? tensor : with_axis(tensor, 2);
  return cache.layout == PageLayout::nz ? CacheLayout::nz(pages) : CacheLayout::nd(pages);
}

}  // namespace

int64_t latent_width(const LatentCache& cache) {
  return cache.rope ? last_size(cache.latent) : std::clamp<int64_t>(cache.latent_dim, 0, kMaxWidth);
}

int64_t rope_width(const LatentCache& cache) {
  if (cache.rope) return last_size(cache.rope);
  const int64_t row = last_size(cache.latent);
  const int64_t latent = latent_width(cache);
  return std::max<int64_t>(
      0, has_scales(cache) ? row_format(cache.format).rope_width(latent, row) : row - latent);
}

void check_cache(const CacheNames& names, const LatentCache& cache) {
  check_pages(names, cache, {names.latent, cache.latent});
  if (cache.rope) {
    check_pages(names, cache, {names.rope, cache.rope});
    check_width(names.latent, cache.latent.shape[-1]);
  } else {
    check_width(names.latent_dim, cache.latent_dim);
  }
  if (has_scales(cache)) {
    check_scaled_rows(names, cache);
  } else if (!cache.rope) {
    check_whole_rows(names, cache);
  }
  check_width(cache.rope ? names.rope : names.latent, rope_width(cache), 0);
  check_all_scales(names, cache);
}

void check_same_widths(std::string_view name, const LatentCache& cache, std::string_view like_name,
                       const LatentCache& like) {
  if (latent_width(cache) == latent_width(like) && rope_width(cache) == rope_width(like)) return;
  refuse(ErrorKind::value, name,
         text("rows of ", latent_width(like), " + ", rope_width(like), ", as ", like_name),
         text(latent_width(cache), " + ", rope_width(cache)));
}

CacheParts parts_of(const LatentCache& cache) {
  const auto part = [&](const Tensor& tensor, int64_t width, const Tensor& scale,
                        const Tensor& offset) {
    const Tensor& factor = cache.dequant_scale ? cache.dequant_scale : scale;
    return RowSource{.layout = layout_of(cache, tensor),
                     .type = stored_type(cache, tensor),
                     .width = width,
                     .scale = factor && width > 0 ? &factor : nullptr,
                     .offset = offset ? &offset : nullptr,
                     .scale_divides = static_cast<bool>(cache.dequant_scale)};
  };
  CacheParts parts{part(cache.latent, latent_width(cache), cache.latent_scale, cache.latent_offset),
                   part(cache.rope ? cache.rope : cache.latent, rope_width(cache), cache.rope_scale,
                        cache.rope_offset)};
  const CacheLayout& rows = parts.latent.layout;
  const int64_t latent = parts.latent.width;
  const RowFormat& format = row_format(cache.format);
  if (format.has_scales()) {
    parts.latent.groups = {rows.from_byte(format.scales_offset(latent)), format.group_width,
                           format.least_scale, format.scale};
    parts.latent.bf16_tail = format.bf16_tail;
    parts.rope.type = format.rope;
  }
  if (format.is_planar && rows.pages > 0) {
    parts.latent.layout.row_stride = format.scales_offset(latent);
    parts.latent.groups.layout = rows.from_byte(rows.page_size * format.scales_offset(latent));
    parts.latent.groups.layout.row_stride = format.scale_bytes(latent);
  }
  if (!cache.rope && parts.rope.width > 0) {
    parts.rope.layout =
        rows.from_byte(has_scales(cache) ? format.rope_offset(latent) : parts.latent.row_bytes());
  }
  return parts;
}

}  // namespace latentops
