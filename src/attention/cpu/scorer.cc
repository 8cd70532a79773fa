#include "attention/cpu/scorer.h"

#include "latentops/numbers.h"

namespace latentops::cpu {
namespace {

// A piece of keys is 8 KiB in fp32. It shares L1 with 16 KiB of queries, if those are 16.
constexpr int kKeyPieceRows = 8;
constexpr int64_t kKeyPieceColumns = 256;

float* take_packed(const RowSource& queries, int most_rows, Arena& arena) {
  return arena.take<float>(round_up(most_rows, gemm::kMaxLanes) *
                           round_up(queries.width, gemm::kMaxStep));
}

std::array<OperandRows, 2> take_segments(const std::array<RowSource, 2>& keys, int block_keys,
                                         Arena& arena) {
  return {OperandRows(keys[0], block_keys, arena), OperandRows(keys[1], block_keys, arena)};
}

}  // namespace

Scorer::Scorer(const Scoring& scoring, int most_rows, int block_keys, Arena& arena)
    : scoring_(scoring),
      queries_{RowDecoder(scoring.queries[0], gemm::kMaxPanel, arena),
               RowDecoder(scoring.queries[1], gemm::kMaxPanel, arena)},
      keys_{take_segments(scoring.keys, block_keys, arena),
            take_segments(scoring.extra_keys, block_keys, arena)},
      packed_{take_packed(scoring.queries[0], most_rows, arena),
              take_packed(scoring.queries[1], most_rows, arena)},
      unpacked_(arena.take<float>(
          gemm::kMaxPanel * decoded_pitch(std::max(scoring.keys[0].width, scoring.keys[1].width)))),
      scores_(arena.take<float>(round_up(block_keys, gemm::kMaxStep) * gemm::kMaxPanel)) {}

void Scorer::prepare(const gemm::Kernel& kernel, Isa isa, bool applies_group_scales) {
  kernel_ = &kernel;
  for (RowDecoder& decoder : queries_) decoder.prepare(kernel.operand, isa);
  for (int cache = 0; cache < scoring_.caches(); ++cache) {
    for (OperandRows& rows : keys_[cache]) rows.prepare(kernel, isa, applies_group_scales);
  }
}

float* Scorer::packed(size_t segment, const PanelRows& panel, int64_t column) const {
  const int64_t values = panel.first * round_up(scoring_.queries[segment].width, gemm::kMaxStep) +
                         column * panel.width;
  return packed_[segment] + values * size_of(kernel_->operand) / gemm::kWordBytes;
}

void Scorer::pack_queries(const Task& task) {
  for (size_t segment = 0; segment < queries_.size(); ++segment) {
    const RowSource& source = scoring_.queries[segment];
    if (source.width == 0) continue;
    RowDecoder& decoder = queries_[segment];
    const int64_t stride = decoded_pitch(source.width) * gemm::kWordBytes;
    for_each_panel(task, [&](const PanelRows& panel) {
      for_each_row(task, scoring_.group(), panel.first, panel.count,
                   [&](int r, int64_t query, int64_t head) {
                     decoder.point(r, source.layout.row(task.page, task.first_query + query, head));
                   });
      for (int r = panel.count; r < panel.width; ++r) decoder.point(r, nullptr);
      decoder.decode(panel.width, unpacked_, stride);
      kernel_->pack_b({reinterpret_cast<std::byte*>(unpacked_), stride}, panel.width, source.width,
                      packed(segment, panel));
    });
  }
}

void Scorer::gemm_qk(const PanelRows& panel, gemm::Lanes lanes, int count, PrefetchList& ahead) {
  for (size_t segment = 0; segment < scoring_.keys.size(); ++segment) {
    if (scoring_.keys[segment].width == 0) continue;
    keys(segment).for_each_piece(count, kKeyPieceRows, kKeyPieceColumns,
                                 [&](const Piece& piece, const gemm::Rows& rows, gemm::Strided) {
                                   kernel_->gemm_nt(
                                       {.a = rows,
                                        .b = packed(segment, panel, piece.first_column),
                                        .c = {scores(panel).row(piece.first_row), panel.width},
                                        .m = piece.rows,
                                        .n = lanes,
                                        .k = piece.columns,
                                        .adds = segment > 0 || piece.first_column > 0},
                                       ahead);
                                 });
  }
}

}  // namespace latentops::cpu
