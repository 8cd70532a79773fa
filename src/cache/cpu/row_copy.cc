#include "cache/row_copy.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "cache/cpu/slots.h"
#include "core/walk.h"
#include "cpu/parallel.h"
#include "rows/cpu/decoder.h"
#include "rows/cpu/encoder.h"

namespace latentops::cpu {
namespace {

constexpr int kBatch = 2 * kRowGroup;

// One thread's copy of one part.
class PartCopy {
 public:
  PartCopy(const RowSource& source, const RowSource& target, Reorder reorder, Arena& arena)
      : source_(source),
        target_(target),
        reorder_(reorder),
        pitch_(decoded_pitch(source.width)),
        reader_(source, kBatch, arena),
        writer_(target, 1, arena),
        decoded_(arena.take<float>(kBatch * pitch_)),
        unordered_(arena.take<float>(reorder == Reorder::none ? 0 : pitch_)) {}

  void prepare() {
    if (source_.width == 0) return;
    keeps_bytes_ = reorder_ == Reorder::none && encode_alike(source_, target_);
    reader_.prepare(DType::fp32);
    writer_.prepare(kernels_for<RowKernels>(), DType::fp32, false, false);
  }

  void copy(int count, const int64_t* from, const int64_t* to) {
    if (source_.width == 0) return;
    if (!keeps_bytes_) return convert(count, from, to);
    for (int r = 0; r < count; ++r) {
      if (from[r] < 0) {  // Zeros need not be stored as zero bytes.
        convert(1, from + r, to + r);
      } else {
        copy_bytes(from[r], to[r]);
      }
    }
  }

 private:
  void copy_bytes(int64_t from, int64_t to) {
    reader_.point_at_slots(1, &from);
    const std::byte* const stored = reader_.stored(1)[0];
    const CacheLayout& layout = target_.layout;
    std::byte* const row = layout.row(to, 0);
    if (layout.rows_are_contiguous()) {
      std::memcpy(row, stored, target_.row_bytes());
    } else {
      for (int64_t chunk = 0; chunk < target_.row_bytes() / kNzChunkBytes; ++chunk)
        std::memcpy(row + chunk * layout.chunk_stride, stored + chunk * kNzChunkBytes,
                    kNzChunkBytes);
    }
    if (!target_.groups) return;
    std::memcpy(target_.groups.layout.row(to, 0), reader_.scales(0), target_.scale_bytes());
  }

  void convert(int count, const int64_t* from, const int64_t* to) {
    reader_.point_at_slots(count, from);
    reader_.decode(count, decoded_, pitch_ * int64_t{sizeof(float)});
    for (int r = 0; reorder_ != Reorder::none && r < count; ++r) reorder(decoded_ + r * pitch_);
    StoreJob job;
    job.x = fp32_rows(decoded_, pitch_);
    writer_.locate(count, to, 0, job);
    for_each_group(count, [&](int first, int rows) { writer_.store(job, first, rows); });
  }

  void reorder(float* row) const {
    const int64_t half = source_.width / 2;
    std::copy_n(row, source_.width, unordered_);
    for (int64_t i = 0; i < half; ++i) {
      if (reorder_ == Reorder::pairs_to_halves) {
        row[i] = unordered_[2 * i];
        row[half + i] = unordered_[2 * i + 1];
      } else {
        row[2 * i] = unordered_[i];
        row[2 * i + 1] = unordered_[half + i];
      }
    }
  }

  const RowSource& source_;
  const RowSource& target_;
  Reorder reorder_;
  int64_t pitch_;
  bool keeps_bytes_ = false;
  RowDecoder reader_;
  RowEncoder writer_;
  float* decoded_;
  float* unordered_;
};

// Construction only lays out the workspace.
struct CopyPlan {
  CopyPlan(const RowCopy& given, int threads, Arena& arena)
      : copy(given),
        tokens(copy.source_slots->shape[0]),
        workers(workers_for(tokens, copy.target.latent.row_bytes() + copy.target.rope.row_bytes(),
                            threads)) {
    if (copy.target_slots == nullptr) return;
    slots.emplace(*copy.target_slots, Indexing::slot, 1, tokens, copy.target.latent.layout,
                  workers > 1, arena);
  }

  const RowCopy& copy;
  int64_t tokens;
  int workers;
  std::optional<SlotPlan> slots;
};

class CopyWorker {
 public:
  CopyWorker(const CopyPlan& plan, Arena& arena)
      : plan_(plan),
        latent_(plan.copy.source.latent, plan.copy.target.latent, Reorder::none, arena),
        rope_(plan.copy.source.rope, plan.copy.target.rope, plan.copy.reorder, arena) {}

  void copy_tokens(int64_t begin, int64_t end) {
    latent_.prepare();
    rope_.prepare();
    std::array<int64_t, kBatch> from{};
    std::array<int64_t, kBatch> to{};
    for (int64_t token = begin; token < end;) {
      int count = 0;
      for (; token < end && count < kBatch; ++token) {
        from[count] = index_at(*plan_.copy.source_slots, token);
        if (plan_.copy.reads_by_token && from[count] >= 0) from[count] = token;
        to[count] = plan_.slots ? *plan_.slots->from(token) : token;
        count += to[count] >= 0 ? 1 : 0;
      }
      latent_.copy(count, from.data(), to.data());
      rope_.copy(count, from.data(), to.data());
    }
  }

 private:
  const CopyPlan& plan_;
  PartCopy latent_;
  PartCopy rope_;
};

size_t one_pass_bytes(const RowCopy& copy, int threads) {
  Arena arena;
  const CopyPlan plan(copy, threads, arena);
  return arena.size() + plan.workers * bytes_of<CopyWorker>(plan);
}

void copy_in_one_pass(const RowCopy& copy, const Context& context, Arena arena) {
  CopyPlan plan(copy, context.threads, arena);
  if (plan.tokens == 0) return;
  if (plan.slots) plan.slots->fill();
  parallel_with<CopyWorker>(
      plan, arena, context, plan.workers, plan.tokens,
      [&](CopyWorker& worker, int64_t begin, int64_t end) { worker.copy_tokens(begin, end); });
  if (plan.slots && plan.slots->turn_to_held_back())
    CopyWorker(plan, arena).copy_tokens(0, plan.tokens);
}

}  // namespace

size_t row_copy_workspace(const RowCopy& copy, int threads) {
  if (!copy.is_in_place) return one_pass_bytes(copy, threads);
  Arena arena;
  const auto [out, back] = by_way_of(arena, copy);
  return arena.size() + std::max(one_pass_bytes(out, threads), one_pass_bytes(back, threads));
}

void copy_rows(const RowCopy& copy, const Context& context) {
  Arena arena(context.workspace);
  if (!copy.is_in_place) return copy_in_one_pass(copy, context, arena);
  const auto [out, back] = by_way_of(arena, copy);
  copy_in_one_pass(out, context, arena);
  copy_in_one_pass(back, context, arena);
}

}  // namespace latentops::cpu
