#include "attention/cpu/scorer.h"

#include "latentops/numbers.h"

namespace latentops::cpu {

Scorer::Scorer(const Scoring& scoring, int block, int block_keys, Arena& arena)
    : scoring_(scoring),
      queries_{RowDecoder(scoring.queries[0], kMaxPanel, arena),
               RowDecoder(scoring.queries[1], kMaxPanel, arena)},
      keys_{OperandRows(scoring.keys[0], block_keys, arena),
            OperandRows(scoring.keys[1], block_keys, arena)},
      packed_{arena.take<float>(round_up(block, kMaxLanes) * decoded_pitch(scoring.keys[0].width)),
              arena.take<float>(round_up(block, kMaxLanes) * decoded_pitch(scoring.keys[1].width))},
      unpacked_(arena.take<float>(
          kMaxPanel * decoded_pitch(std::max(scoring.keys[0].width, scoring.keys[1].width)))),
      scores_(arena.take<float>(int64_t{block_keys} * kMaxPanel)) {}

void Scorer::prepare(const TileKernels& kernels, bool applies_group_scales) {
  kernels_ = &kernels;
  for (RowDecoder& reader : queries_) reader.prepare(kernels.operand, kernels.isa);
  for (OperandRows& rows : keys_) rows.prepare(kernels, applies_group_scales);
}

int64_t Scorer::words_of(size_t segment) const {
  return ceil_div(scoring_.keys[segment].width * size_of(kernels_->operand), kWordBytes);
}

Panel Scorer::packed(size_t segment, int first_row, int width) const {
  return {packed_[segment] + first_row * round_up(words_of(segment), kMaxLanes), width};
}

void Scorer::pack_queries(const Task& task) {
  for (size_t segment = 0; segment < queries_.size(); ++segment) {
    const RowSource& part = scoring_.queries[segment];
    if (part.width == 0) continue;
    RowDecoder& reader = queries_[segment];
    const int64_t pitch = decoded_pitch(part.width);
    for_each_panel(task, [&](int first, int rows, int width) {
      for_each_row(task, scoring_.group(), first, rows, [&](int r, int64_t query, int64_t head) {
        reader.point(r, part.layout.row(task.page, task.first_query + query, head));
      });
      for (int r = rows; r < width; ++r) reader.point(r, nullptr);
      reader.decode(width, unpacked_, pitch * kWordBytes);
      kernels_->transpose(unpacked_, pitch, width, words_of(segment),
                          packed(segment, first, width).data, width);
    });
  }
}

Panel Scorer::score(int first_row, int width, int count, PrefetchList& ahead) {
  const Panel scores{scores_, width};
  for (size_t segment = 0; segment < keys_.size(); ++segment) {
    kernels_->score({.keys = keys_[segment].rows(),
                     .count = static_cast<int>(round_up(count, kRowStep)),
                     .words = words_of(segment),
                     .queries = packed(segment, first_row, width),
                     .scale = static_cast<float>(scoring_.scale),
                     .adds = segment > 0,
                     .scores = scores},
                    ahead);
  }
  return scores;
}

}  // namespace latentops::cpu
