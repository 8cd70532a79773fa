// Writes one small token into a paged cache through the C++ API, then shows a refused call.
#include <latentops/ops.h>

#include <array>
#include <cstdio>
#include <vector>

namespace lo = latentops;

namespace {

void print_row(const char* name, const float* row) {
  std::printf("%s: %.2f %.2f %.2f %.2f\n", name, row[0], row[1], row[2], row[3]);
}

}  // namespace

int main() try {
  constexpr auto kFp32 = lo::DType::fp32;
  const std::array<float, 8> token = {3, -3, 3, -3, /* the latent, then the key: */ 1, 2, 3, 4};
  const std::array<float, 4> gamma = {1, 2, 3, 4};
  const std::array<float, 4> cos = {0, 0, 0, 0};
  const std::array<float, 4> sin = {1, 1, 1, 1};
  int64_t slot = 5;

  // Two pages of four rows. Both caches are columns of this one buffer.
  std::vector<float> memory(64);
  const lo::Tensor rows(memory.data(), kFp32, {2, 4, 1, 8});

  const lo::KvRmsNormRopeCacheArgs args{.kv = {token.data(), kFp32, {1, 1, 1, 8}},
                                        .gamma = {gamma.data(), kFp32, {4}},
                                        .cos = {cos.data(), kFp32, {1, 1, 1, 4}},
                                        .sin = {sin.data(), kFp32, {1, 1, 1, 4}},
                                        .index = {&slot, lo::DType::int64, {1}},
                                        .k_cache = rows.slice(3, 4, 8),
                                        .c_kv_cache = rows.slice(3, 0, 4),
                                        .epsilon = 1e-6,
                                        .cache_mode = lo::CacheMode::pa};

  // Optional: with a workspace of the caller's, a call allocates nothing.
  std::vector<std::byte> workspace(lo::workspace_size(args));
  lo::kv_rmsnorm_rope_cache(args, {.workspace = workspace});
  print_row("latent", &memory[slot * 8]);
  print_row("key", &memory[slot * 8 + 4]);

  try {
    slot = 8;
    lo::kv_rmsnorm_rope_cache(args);
    return 1;
  } catch (const lo::Error& error) {
    std::printf("refused: %s\n", error.what());
  }
} catch (const lo::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
