// The matrix micro-kernels and the online softmax, which all attention is made of. Winograd's
// products are scores too, with tiles for keys and output channels for queries.
//
// Queries lie in the vector lanes, a panel of a few vectors at a time, and keys and values are
// broadcast against them. So keys need no packing, no width wastes lanes, the softmax has no sum
// across lanes, and no query's result depends on its neighbours.
//
// A word is 4 bytes of an operand: one fp32, or two bf16 that are neighbours in the sum.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/isa.h"
#include "cpu/prefetch_list.h"
#include "latentops/tensor.h"

namespace latentops::cpu {

inline constexpr int64_t kWordBytes = 4;
inline constexpr int kMaxLanes = 16;
inline constexpr int kMaxPanel = 32;
// Keys and value columns go through the micro-kernels in multiples of this.
inline constexpr int kRowStep = 4;

// Rows of `width` words, a whole number of vectors, with one lane for each query.
struct Panel {
  float* data = nullptr;
  int width = 0;

  float* row(int64_t number) const { return data + number * width; }
  Panel from_row(int64_t number) const { return {row(number), width}; }
};

// scores[key] = scale * (key . queries), plus what was there if `adds`.
struct ScoreJob {
  const std::byte* const* keys = nullptr;
  int count = 0;  // a multiple of kRowStep
  int64_t words = 0;
  Panel queries{};  // a row for each word
  float scale = 1;
  bool adds = false;
  Panel scores{};
};

// The softmax so far of a panel's queries. Its result would be `out` / sum.
struct Softmax {
  static constexpr int kHeaderRows = 2;

  Panel state;

  float* largest() const { return state.row(0); }
  float* sum() const { return state.row(1); }
  Panel out() const { return state.from_row(kHeaderRows); }  // a row for each value column
};

// Turns scores into operand rows of exp(score - largest), in place, and updates largest and sum.
struct WeighJob {
  Panel scores{};  // with room for a multiple of kRowStep
  int count = 0;
  const float* bias = nullptr;       // laid out as the scores
  const int32_t* visible = nullptr;  // how many of the keys each query sees; null for all
  Softmax softmax{};
  float* rescale = nullptr;  // the factor by which the earlier keys' weights shrink
};

// out[column] = out[column] * rescale + sum over keys of values[key][column] * weights[key].
struct AccumulateJob {
  const std::byte* values = nullptr;  // a row of words for each row of weights
  int64_t stride = 0;                 // in bytes
  int64_t columns = 0;                // a multiple of kRowStep
  int depth = 0;                      // rows of weights
  Panel weights{};
  const float* rescale = nullptr;
  Panel out{};
};

struct TileKernels {
  Isa isa;        // Another thread may change the active one, and the decoder must be of the same.
  DType operand;  // fp32, or bf16 in pairs
  int lanes;
  int panel_width;  // the widest

  void (*score)(const ScoreJob& job, PrefetchList& ahead);
  void (*weigh)(const WeighJob& job);
  void (*accumulate)(const AccumulateJob& job, PrefetchList& ahead);
  // Makes operand rows of columns [first, end) of bf16 rows, two rows at a time.
  void (*interleave)(const std::byte* const* rows, int pairs, int64_t first, int64_t end,
                     std::byte* to, int64_t stride);

  // Adds the keys of `part` to those of `total`.
  void (*fold)(Softmax total, Softmax part, int64_t columns);
  // Divides by the sum. A query that has seen nothing gets zeros.
  void (*normalise)(Softmax softmax, int64_t columns);

  // totals[key] += sum over the first `lanes` of weights * max(0, scores[key] * scales[key]).
  void (*add_rectified)(Panel scores, int lanes, int count, const float* scales,
                        const float* weights, float* totals);
  // Words, with pitches in words. Both sizes are rounded up to whole vectors.
  void (*transpose)(const float* from, int64_t from_pitch, int64_t rows, int64_t columns, float* to,
                    int64_t to_pitch);

  // Multiplies and adds in registers alone, to find the peak. Returns the operations done.
  int64_t (*spin)(int64_t steps);
};

template <Isa kIsa>
const TileKernels& tile_kernels_for(bool may_round_to_bf16);

const TileKernels& tile_kernels(bool may_round_to_bf16, Isa isa = active_isa());

}  // namespace latentops::cpu
