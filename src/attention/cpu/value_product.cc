#include "attention/cpu/value_product.h"

#include <array>

namespace latentops::cpu {
namespace {

// Values that only one panel reads are packed this many columns at a time, and so stay in L1.
constexpr int64_t kStripColumns = 96;

// A decoded piece is 12 KiB. All the pieces of one strip of columns follow each other, so that
// strip of the sums stays in L1 too.
constexpr int kValuePieceRows = 24;
constexpr int64_t kValuePieceColumns = kScaleGroup;

constexpr auto kOnes = [] {
  std::array<float, gemm::kMaxPanel> ones{};
  ones.fill(1);
  return ones;
}();

}  // namespace

void ValueProduct::start_block(OperandRows& values, int keys, bool is_for_one_panel,
                               PrefetchList& ahead) {
  values_ = &values;
  const bool packs_all = kernel_->tn_input == gemm::TnInput::packed && !is_for_one_panel;
  whole_ =
      packs_all ? kernel_->pack_a(values.rows(), keys, columns_, packed_, ahead) : gemm::Strided{};
}

void ValueProduct::gemm_pv(gemm::Panel weights, gemm::Lanes lanes, int keys, const float* rescale,
                           gemm::Sums sums, PrefetchList& ahead) {
  gemm::TnJob job{.a_strided = whole_,
                  .b = weights,
                  .beta = rescale,
                  .c = sums,
                  .m = columns_,
                  .n = lanes,
                  .k = keys};
  if (whole_.data != nullptr) return kernel_->gemm_tn(job, ahead);
  if (kernel_->tn_input == gemm::TnInput::packed) {
    for (; job.first_m < columns_; job.first_m += kStripColumns) {
      job.m = std::min(kStripColumns, columns_ - job.first_m);
      job.a_strided = kernel_->pack_a(values_->rows(job.first_m), keys, job.m, packed_, ahead);
      kernel_->gemm_tn(job, ahead);
    }
    return;
  }
  values_->for_each_piece(keys, kValuePieceRows, kValuePieceColumns,
                          [&](const Piece& piece, const gemm::Rows& rows, gemm::Strided strided) {
                            job.a = rows;
                            job.a_strided = strided;
                            job.b.data = weights.row(piece.first_row);
                            job.beta = piece.first_row == 0 ? rescale : kOnes.data();
                            job.first_m = piece.first_column;
                            job.m = piece.columns;
                            job.k = piece.rows;
                            kernel_->gemm_tn(job, ahead);
                          });
}

}  // namespace latentops::cpu
