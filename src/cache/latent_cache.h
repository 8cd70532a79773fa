// A LatentCache as an operator's argument: its fields in a schema, their checks, and its two parts.
#pragma once

#include <array>
#include <string_view>

#include "latentops/ops.h"
#include "latentops/schema.h"
#include "rows/layout.h"

namespace latentops {

// What a cache's fields are called as arguments.
struct CacheNames {
  std::string_view cache, latent, rope, latent_scale, latent_offset, rope_scale, rope_offset;
  std::string_view dequant_scale, latent_dim, format, layout;
};

// clang-format off
#define LATENTOPS_CACHE_NAMES(prefix) CacheNames{ \
    prefix, prefix "_latent", prefix "_rope", prefix "_latent_scale", prefix "_latent_offset", \
    prefix "_rope_scale", prefix "_rope_offset", prefix "_dequant_scale", prefix "_latent_dim", \
    prefix "_format", prefix "_layout"}
// clang-format on

inline constexpr auto kCacheNames = LATENTOPS_CACHE_NAMES("cache");

inline constexpr std::array kLatentCacheTypes = {DType::fp16, DType::bf16,       DType::fp32,
                                                 DType::int8, DType::fp8_e4m3fn, DType::fp8_e5m2,
                                                 DType::uint8};

inline constexpr auto kCacheFormats = [] {
  std::array<Choice, kRowFormats.size()> choices;
  for (size_t i = 0; i < choices.size(); ++i)
    choices[i] = {kRowFormats[i].name, static_cast<int32_t>(i)};
  return choices;
}();
inline constexpr std::array<Choice, 2> kPageLayouts = {{{"nd", 0}, {"nz", 1}}};

template <class Args>
void add_cache(Schema<Args>& schema, const CacheNames& names, const LatentCache& cache, Role role,
               bool is_optional = false) {
  if (role == Role::updated) {
    schema.updated(names.latent, cache.latent, kLatentCacheTypes);
    schema.optional_updated(names.rope, cache.rope, kLatentCacheTypes);
  } else {
    if (is_optional) {
      schema.optional_input(names.latent, cache.latent, kLatentCacheTypes);
    } else {
      schema.input(names.latent, cache.latent, kLatentCacheTypes);
    }
    schema.optional_input(names.rope, cache.rope, kLatentCacheTypes);
  }
  schema.optional_input(names.latent_scale, cache.latent_scale, kFp32Only);
  schema.optional_input(names.latent_offset, cache.latent_offset, kFp32Only);
  schema.optional_input(names.rope_scale, cache.rope_scale, kFp32Only);
  schema.optional_input(names.rope_offset, cache.rope_offset, kFp32Only);
  schema.optional_input(names.dequant_scale, cache.dequant_scale, kFp32Only);
  schema.option(names.latent_dim, cache.latent_dim);
  schema.option(names.format, cache.format, kCacheFormats);
  schema.option(names.layout, cache.layout, kPageLayouts);
}

void check_cache(const CacheNames& names, const LatentCache& cache);

// `name` is a cache whose rows must be as wide as those of `like`.
void check_same_widths(std::string_view name, const LatentCache& cache, std::string_view like_name,
                       const LatentCache& like);

// Dv and Dk. These two bear a cache that has not been checked.
int64_t latent_width(const LatentCache& cache);
int64_t rope_width(const LatentCache& cache);

inline int64_t slot_count(const LatentCache& cache) {
  return cache.latent.shape[0] * cache.latent.shape[1];
}

// They point into `cache`.
struct CacheParts {
  RowSource latent;
  RowSource rope;
};
CacheParts parts_of(const LatentCache& cache);

}  // namespace latentops
