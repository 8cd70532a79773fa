// A call of the fused write with its own tensors, and its check against float64.
#pragma once

#include <vector>

#include "support.h"

namespace latentops::test {

struct WriteShape {
  DType type = DType::bf16;
  DType key_type = type;
  DType latent_type = type;
  CacheMode mode = CacheMode::pa;
  int64_t batches = 1;
  int64_t heads = 1;
  int64_t length = 8;
  int64_t latent = 512;
  int64_t rotary = 64;
  int64_t pages = 4;
  int64_t page_size = 16;
  int64_t key_with_v = -1;  // the width of kv in the form with v
  bool outputs = false;
};

struct WriteCase {
  // With `irregular`, strides, broadcasts, types and options are random too.
  WriteCase(const WriteShape& sizes, Random& random, bool irregular = false);

  void set_index(const std::vector<int64_t>& values);
  KvRmsNormRopeCacheArgs args() const;
  void run(const Context& context) const { test::run(kv_rmsnorm_rope_cache, args(), context); }
  // Every value that should have been written is right, and no other byte has changed.
  void check() const;
  void expect_untouched() const;

  struct Part {
    Array cache, scale, offset, out;
  };

  WriteShape shape;
  Array kv, gamma, cos, sin, index, v;
  Part key, latent;
  std::vector<int64_t> index_values;
  double epsilon = 1e-5;
  RopeStyle style = RopeStyle::pairs_to_halves;
};

}  // namespace latentops::test
