#pragma once

#include "latentops/ops.h"
#include "weights/matrix.h"

namespace latentops::ops::linear {

Declaration declare();
Declaration declare_for_heads();

// What both operators come to: a product for each head. `linear` has one head.
struct Heads {
  const Tensor& x;
  const PackedWeight& weight;
  weights::Epilogue epilogue;
  Activations activations;
  const Tensor& out;  // absent while a workspace is sized
  bool has_head_axis;
  int64_t first_row;
  int64_t rows;

  int64_t count() const { return has_head_axis ? x.shape[-2] : 1; }
  int64_t tokens() const { return count() == 0 ? 0 : weights::tokens_of(x) / count(); }

  // Where a head's rows lie.
  int64_t matrix_of(int64_t head) const { return is_stacked() ? 0 : head; }
  int64_t first_row_of(int64_t head) const {
    return first_row + (is_stacked() ? head * (weight.rows / count()) : 0);
  }

  // One head of x or `out`. Its rows are the tokens.
  Tensor head_of(const Tensor& tensor, int64_t head) const {
    return has_head_axis ? tensor.slice(-2, head, head + 1) : tensor;
  }

 private:
  bool is_stacked() const { return weights::matrix_count(weight) == 1; }
};

size_t cpu_workspace(const Heads& heads, const Context& context);
void run_on_cpu(const Heads& heads, const Context& context);

size_t transposed_workspace(const Heads& heads, const Context& context);
void run_transposed(const Heads& heads, const Context& context);

}  // namespace latentops::ops::linear
