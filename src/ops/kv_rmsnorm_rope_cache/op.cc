#include "ops/kv_rmsnorm_rope_cache/op.h"

#include "cache/checks.h"
#include "cache/fused_write.h"
#include "core/builtins.h"
#include "latentops/check.h"
#include "latentops/numbers.h"
#include "ops/rope/op.h"

namespace latentops::ops::kv_rmsnorm_rope_cache {
namespace {

constexpr std::array<Choice, 6> kModes = {{
    {"Norm", 0},
    {"PA", 1},
    {"PA_BNSD", 2},
    {"PA_NZ", 3},
    {"PA_BLK_BNSD", 4},
    {"PA_BLK_NZ", 5},
}};

struct Widths {
  int64_t gamma;
  int64_t rotary;
  int64_t key;
  int64_t latent;
};

// Several arguments state the widths. Going by two that agree lets an error name the odd one out.
Widths widths_of(const Args& args) {
  const int64_t total = args.kv.shape[3];
  const int64_t rotary = args.cos.shape[3];
  if (args.v) {
    if (rotary > total) {
      refuse(ErrorKind::value, "cos", text("a width of at most kv's ", total), text(rotary));
    }
    return {.gamma = total, .rotary = rotary, .key = total, .latent = args.v.shape[3]};
  }
  const auto split = [&](int64_t latent) {
    return Widths{
        .gamma = latent, .rotary = total - latent, .key = total - latent, .latent = latent};
  };
  if (args.gamma.shape[0] + rotary == total) return split(args.gamma.shape[0]);
  if (args.c_kv_cache.shape[3] + args.k_cache.shape[3] == total) {
    return split(args.c_kv_cache.shape[3]);
  }
  refuse(ErrorKind::value, "kv",
         text("a width of ", args.gamma.shape[0], " + ", rotary, ", as gamma and cos"),
         text(total));
}

void check_inputs(const Args& args, const Widths& widths) {
  const Dims& shape = args.kv.shape;
  check_token_count("kv", shape[0] * shape[2]);
  check_type_or_fp32("gamma", args.gamma, args.kv.dtype);
  check_shape("gamma", args.gamma, {widths.gamma});
  for (const Named& angles : {Named{"cos", args.cos}, Named{"sin", args.sin}}) {
    check_type_or_fp32(angles.name, angles.tensor, args.kv.dtype);
    check_broadcasts(angles.name, angles.tensor, {shape[0], shape[1], shape[2], widths.rotary});
  }
  rope::check_even_width("cos", args.cos);
  if (args.v) {
    check_type("v", args.v, args.kv.dtype);
    check_shape("v", args.v, {shape[0], shape[1], shape[2], widths.latent});
  }
  check_epsilon(args.epsilon);
}

void check_caches(const Args& args, const Widths& widths) {
  const int64_t heads = args.kv.shape[1];
  const Dims& given = args.k_cache.shape;
  Dims shape = args.cache_mode == CacheMode::norm
                   ? Dims{args.kv.shape[0], heads, given[2], widths.key}
                   : Dims{given[0], given[1], heads, widths.key};
  const Named key{"k_cache", args.k_cache};
  const Named latent{"c_kv_cache", args.c_kv_cache};
  if (given != shape) {
    refuse(
        ErrorKind::value, key.name,
        text("shape ", shape, " for cache_mode ", kModes[static_cast<int>(args.cache_mode)].name),
        text(given));
  }
  shape[3] = widths.latent;
  check_shape(latent.name, latent.tensor, shape);
  check_encoding(key, {"k_rope_scale", args.k_rope_scale}, {"k_rope_offset", args.k_rope_offset},
                 args.kv.dtype, heads);
  check_encoding(latent, {"c_kv_scale", args.c_kv_scale}, {"c_kv_offset", args.c_kv_offset},
                 args.kv.dtype, heads);
  if (is_nz(args.cache_mode)) {
    check_nz(key);
    check_nz(latent);
  }
}

void check_index_size(const Args& args) {
  const bool by_block = is_by_block(args.cache_mode);
  const int64_t page_size = args.k_cache.shape[1];
  if (by_block && page_size == 0) refuse(ErrorKind::value, "k_cache", "pages with rows", "0 rows");
  const int64_t length = args.kv.shape[2];
  const int64_t count = args.kv.shape[0] * (by_block ? ceil_div(length, page_size) : length);
  if (args.index.elements() == count) return;
  refuse(ErrorKind::value, "index",
         text(count, " elements, one for each ", by_block ? "page of each sequence" : "token"),
         text(args.index.elements()));
}

void check(const Args& args) {
  const auto cache_axes = args.cache_mode == CacheMode::norm ? "[B, N, L, D]" : "[pages, P, N, D]";
  check_rank("kv", args.kv, 4, "[B, N, S, D]");
  check_rank("gamma", args.gamma, 1, "[D]");
  check_rank("cos", args.cos, 4, "[B or 1, N or 1, S or 1, Dk]");
  check_rank("sin", args.sin, 4, "[B or 1, N or 1, S or 1, Dk]");
  check_rank("k_cache", args.k_cache, 4, cache_axes);
  check_rank("c_kv_cache", args.c_kv_cache, 4, cache_axes);
  if (args.v) check_rank("v", args.v, 4, "[B, N, S, Dvalue]");
  const Widths widths = widths_of(args);
  check_inputs(args, widths);
  check_caches(args, widths);
  check_index_size(args);
}

void check_indices(const Args& args) {
  const Dims& shape = args.k_cache.shape;
  if (args.cache_mode == CacheMode::norm) {
    check_index_range({"index", args.index}, shape[2], "rows");
  } else {
    check_index_range({"index", args.index}, shape[0] * shape[1], "slots");
  }
}

FusedWrite as_fused_write(const Args& args) {
  const CacheMode mode = args.cache_mode;
  const auto layout = mode == CacheMode::norm ? CacheLayout::heads_first
                      : is_nz(mode)           ? CacheLayout::nz
                                              : CacheLayout::nd;
  const auto part = [&](const Tensor& cache, const Tensor& scale, const Tensor& offset) {
    return RowSource{layout(cache), cache.dtype, cache.shape[3], scale ? &scale : nullptr,
                     offset ? &offset : nullptr};
  };
  const TokenRows kv = TokenRows::by_batch(args.kv);
  const int64_t normed = args.gamma.shape[0];
  return {.batches = args.kv.shape[0],
          .heads = args.kv.shape[1],
          .length = args.kv.shape[2],
          .normed = kv.columns(0, normed),
          .rotary = kv.columns(normed, kv.width - normed),
          .value = TokenRows::by_batch(args.v),
          .gamma = &args.gamma,
          .epsilon = args.epsilon,
          .cos = TokenRows::by_batch(args.cos),
          .sin = TokenRows::by_batch(args.sin),
          .style = args.rope,
          .rotary_group = args.cos.shape[3],
          .index = &args.index,
          .index_name = "index",
          .indexing = mode == CacheMode::norm ? Indexing::row_of_batch
                      : is_by_block(mode)     ? Indexing::page_of_block
                                              : Indexing::slot,
          .key_part = part(args.k_cache, args.k_rope_scale, args.k_rope_offset),
          .latent_part = part(args.c_kv_cache, args.c_kv_scale, args.c_kv_offset),
          .key_out = TokenRows::by_batch(args.k_rope),
          .latent_out = TokenRows::by_batch(args.c_kv)};
}

}  // namespace

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  schema.input("kv", args.kv, kFloatTypes);
  schema.input("gamma", args.gamma, kFloatTypes);
  schema.input("cos", args.cos, kFloatTypes);
  schema.input("sin", args.sin, kFloatTypes);
  schema.input("index", args.index, kIndexTypes);
  schema.updated("k_cache", args.k_cache, kCacheTypes);
  schema.updated("c_kv_cache", args.c_kv_cache, kCacheTypes);
  schema.optional_input("k_rope_scale", args.k_rope_scale, kFp32Only);
  schema.optional_input("c_kv_scale", args.c_kv_scale, kFp32Only);
  schema.optional_input("k_rope_offset", args.k_rope_offset, kFp32Only);
  schema.optional_input("c_kv_offset", args.c_kv_offset, kFp32Only);
  schema.option("epsilon", args.epsilon);
  schema.numbered_option("cache_mode", args.cache_mode, kModes);
  schema.option("is_output_kv", args.is_output_kv);
  schema.optional_input("v", args.v, kFloatTypes);
  schema.option("rope", args.rope, rope::kStyles);
  const auto rows_for = [&](std::string_view name, const Tensor& field, const Tensor& cache) {
    schema.output(name, field, args.kv,
                  {schema.axis(args.kv, 0), schema.axis(args.kv, 1), schema.axis(args.kv, 2),
                   schema.axis(cache, 3)},
                  &args.is_output_kv);
  };
  rows_for("k_rope", args.k_rope, args.k_cache);
  rows_for("c_kv", args.c_kv, args.c_kv_cache);
  schema.autocast(Autocast::cache, args.k_cache, args.c_kv_cache);
  schema.autocast(Autocast::activation, args.kv, args.v);
  schema.autocast(Autocast::weight, args.gamma, args.cos, args.sin);
  schema.check(check);
  schema.check_indices(check_indices);
  schema.reference(reference);
  add_fused_write_kernels<as_fused_write>(schema);
  return schema.finish();
}

}  // namespace latentops::ops::kv_rmsnorm_rope_cache

void latentops::kv_rmsnorm_rope_cache(const KvRmsNormRopeCacheArgs& args, const Context& context) {
  run_builtin(args, context);
}
