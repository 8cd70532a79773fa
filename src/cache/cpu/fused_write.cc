#include "cache/fused_write.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "cache/cpu/slots.h"
#include "core/arena.h"
#include "core/walk.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "rows/cpu/encoder.h"
#include "rows/cpu/float_rows.h"

namespace latentops::cpu {
namespace {

// Streaming pays for rows that are not in the CPU's caches, and costs one wait for memory at the
// end of the call. Rows of a smaller cache probably are there, and a shorter call is not worth it.
constexpr int64_t kStreamFromCacheBytes = int64_t{8} << 20;
constexpr int64_t kStreamFromTokens = 4;

int64_t row_bytes(const FusedWrite& write) {
  return (write.key_part.width + write.latent_part.width) * size_of(write.normed.type);
}

bool streaming_would_pay(const FusedWrite& write) {
  const int64_t slot_bytes =
      write.heads * (write.key_part.row_bytes() + write.latent_part.row_bytes());
  // A row with group scales is not whole cache lines long.
  return write.tokens() >= kStreamFromTokens && !write.latent_part.groups &&
         write.latent_part.layout.capacity() >= kStreamFromCacheBytes / slot_bytes;
}

bool is_empty(const FusedWrite& write) {
  return write.tokens() == 0 || write.heads == 0 || row_bytes(write) == 0;
}

// Whether all tokens lie evenly spaced, across sequences too. They do in a decode step.
bool sequences_join_up(const FusedWrite& write) {
  if (write.length == 1) return true;
  return std::ranges::all_of(std::array{&write.normed, &write.rotary, &write.value, &write.cos,
                                        &write.sin, &write.key_out, &write.latent_out},
                             [&](const TokenRows* rows) {
                               return rows->batch_stride == rows->token_stride * write.length;
                             });
}

// What all workers share. Construction only lays out the workspace.
struct WritePlan {
  WritePlan(const FusedWrite& fused, int threads, Arena& arena)
      : write(fused),
        other(write.value ? write.value : write.rotary),
        chunked(!write.latent_part.layout.rows_are_contiguous()),
        widens(!RowEncoder::takes(write.latent_part, write.normed.type) ||
               write.latent_part.groups || write.rotates_latent()),
        rotates_normed(write.value || write.rotates_latent()),
        one_run(sequences_join_up(write)),
        workers(workers_for(write.tokens(), write.heads * row_bytes(write), threads)),
        batch(batch_size(widens ? std::min(write.tokens(), int64_t{2} * kRowGroup) : write.tokens(),
                         write.key_part.width + write.latent_part.width)),
        gamma(arena.take<float>(write.normed.width)),
        key(write.key_part, write.heads, arena),
        latent(write.latent_part, write.heads, arena),
        slots(*write.index, write.indexing, write.batches, write.length, write.latent_part.layout,
              workers > 1, arena) {}

  void prepare() {
    slots.fill();
    if (write.tokens() < kStreamFromTokens) prefetch_targets();
    const DType type = write.normed.type;
    const bool stream = streaming_would_pay(write);
    kernels = &kernels_for<RowKernels>();
    const bool normalises = write.gamma != nullptr && !write.value;
    if (write.cos) {
      rotate = kernels->rotate(rotates_normed ? DType::fp32 : type, write.cos.type, write.sin.type,
                               write.style);
    }
    if (write.value || widens) {
      widen = kernels->store({.from = type, .normalises = write.gamma != nullptr});
    }
    if (rotates_normed || !write.cos)
      copy = kernels->store({.from = rotates_normed ? DType::fp32 : type});
    if (write.key_out) {
      key_out = kernels->store({.to = type});
      latent_out = kernels->store({.from = type, .to = type, .normalises = normalises});
    }
    if (write.key_part.width > 0) key.prepare(*kernels, DType::fp32, false, stream);
    latent.prepare(*kernels, widens ? DType::fp32 : type, normalises && !widens, stream);
    if (write.gamma != nullptr) fill_table(*write.gamma, write.normed.width, gamma);
  }

  // A call that is too short to stream has to wait for its rows, which are seldom in the CPU's
  // caches. The first head's can arrive during the rest of prepare(). Unless this is inlined, GCC
  // drops the call as having no effect.
  [[gnu::always_inline]] void prefetch_targets() const {
    for (const int64_t slot : std::span(slots.from(0), write.tokens())) {
      for (const RowSource* part : {&write.latent_part, &write.key_part}) {
        if (slot < 0 || part->width == 0 || !part->layout.rows_are_contiguous()) continue;
        const std::byte* const row = part->layout.row(slot, 0);
        for (int64_t at = 0; at < part->row_bytes(); at += kLineBytes)
          prefetch_to_best_level(row + at);
      }
    }
  }

  const FusedWrite& write;
  const TokenRows& other;  // the input that is not normalised
  bool chunked;
  bool widens;          // the latents reach their writer by way of fp32
  bool rotates_normed;  // the rotation reads the norm's results, and not an input
  bool one_run;
  int workers;
  int batch;
  float* gamma;
  RowEncoder key;
  RowEncoder latent;
  SlotPlan slots;
  const RowKernels* kernels = nullptr;
  RotateRows rotate = nullptr;
  StoreRows widen = nullptr;
  StoreRows copy = nullptr;
  StoreRows key_out = nullptr;
  StoreRows latent_out = nullptr;
};

// One thread's buffers, and its loop over batches of tokens.
class WriteWorker {
 public:
  WriteWorker(const WritePlan& plan, Arena& arena)
      : plan_(plan),
        write_(plan.write),
        normed_(reader(write_.normed, arena)),
        other_(reader(plan.other, arena)),
        cos_(reader(write_.cos, arena, write_.positions != nullptr)),
        sin_(reader(write_.sin, arena, write_.positions != nullptr)),
        key_(arena.take<float>(plan.batch * write_.key_part.width)),
        unrotated_(plan.rotates_normed ? arena.take<float>(plan.batch * write_.cos.width)
                                       : nullptr),
        wide_(plan.widens ? arena.take<float>(plan.batch * write_.normed.width) : nullptr) {
    latent_.gamma = plan.gamma;
    latent_.epsilon = write_.epsilon;
    latent_.spare = arena.take(write_.normed.width * size_of(write_.normed.type));
  }

  void write_tokens(int64_t begin, int64_t end, bool with_outputs) {
    const int64_t run = plan_.one_run ? write_.tokens() : write_.length;
    Batch batch{.sequence = begin / run, .position = begin % run};
    for (int64_t token = begin; token < end; token += batch.count) {
      batch.slots = plan_.slots.from(token);
      batch.available = std::min(end - token, run - batch.position);
      batch.count = batch_length(batch.slots, batch.available);
      if (with_outputs || std::any_of(batch.slots, batch.slots + batch.count,
                                      [](int64_t slot) { return slot >= 0; })) {
        for (batch.head = 0; batch.head < write_.heads; ++batch.head)
          write_batch(batch, with_outputs);
      }
      batch.position += batch.count;
      if (batch.position == run) batch.position = 0, ++batch.sequence;
    }
    if (plan_.key.streams() || plan_.latent.streams()) plan_.kernels->fence();
  }

 private:
  struct Batch {
    int64_t sequence = 0;
    int64_t position = 0;
    int64_t head = 0;
    int count = 0;
    int64_t available = 0;  // evenly spaced tokens, from this batch on
    const int64_t* slots = nullptr;
  };

  // Rows with no values may have a null pointer, to which nothing may be added.
  int64_t stride_of(const TokenRows& rows) const {
    if (rows.width == 0) return 0;
    return write_.length == 1 ? rows.batch_stride : rows.token_stride;
  }

  std::byte* first_row(const TokenRows& rows, const Batch& batch) const {
    if (rows.width == 0) return rows.data;
    return rows.row(batch.sequence, batch.head, 0) + batch.position * stride_of(rows);
  }

  Rows read(const RowReader& reader, const TokenRows& rows, const Batch& batch) const {
    return reader.read(first_row(rows, batch), batch.count, batch.available);
  }

  // A token that is not written may have any position.
  Rows read_angles(const RowReader& reader, const TokenRows& rows, const Batch& batch) const {
    if (write_.positions == nullptr || rows.width == 0) return read(reader, rows, batch);
    std::array<int64_t, kMaxBatch> numbers{};
    for (int r = 0; r < batch.count; ++r) {
      if (batch.slots[r] >= 0) numbers[r] = index_at(*write_.positions, batch.position + r);
    }
    return reader.pick(rows.data, batch.count, numbers.data());
  }

  RowReader reader(const TokenRows& rows, Arena& arena, bool picks = false) const {
    return {rows.type,
            rows.width,
            picks ? rows.token_stride : stride_of(rows),
            rows.value_stride,
            write_.tokens(),
            plan_.batch,
            arena,
            picks};
  }

  // In NZ an odd row shares its cache lines with the one before. Taking it alone lets the groups
  // that follow write whole lines.
  int batch_length(const int64_t* slots, int64_t available) const {
    if (plan_.chunked && available > kRowGroup && slots[0] % 2 == 1 && slots[1] == slots[0] + 1)
      return 1;
    return static_cast<int>(std::min<int64_t>(available, plan_.batch));
  }

  void write_batch(const Batch& batch, bool with_outputs) {
    const int rows = batch.count;
    const int64_t key_width = write_.key_part.width;
    RotateJob rotation{.x = read(other_, plan_.other, batch),
                       .cos = read_angles(cos_, write_.cos, batch),
                       .sin = read_angles(sin_, write_.sin, batch),
                       .width = write_.cos.width,
                       .part = write_.rotary_group,
                       .out = key_,
                       .out_pitch = key_width};
    StoreJob& latent = latent_;
    latent.x = read(normed_, write_.normed, batch);
    if (write_.value) {
      // Whole rows go to the key buffer, and their starts to be rotated.
      to_fp32(plan_.widen, latent.x, key_, key_width, rows);
      to_fp32(plan_.copy, fp32_rows(key_, key_width), unrotated_, write_.cos.width, rows);
      latent.x = std::exchange(rotation.x, fp32_rows(unrotated_, write_.cos.width));
    }
    if (plan_.rotate == nullptr) to_fp32(plan_.copy, rotation.x, key_, key_width, rows);
    StoreJob key;
    key.x = fp32_rows(key_, key_width);
    plan_.key.locate(rows, batch.slots, batch.head, key);
    StoreJob widened;
    if (plan_.widens) {
      to_fp32(plan_.widen, latent.x, wide_, write_.normed.width, rows);
      widened.x = fp32_rows(wide_, write_.normed.width);
    }
    if (write_.rotates_latent()) rotate_latents(rotation, rows);
    StoreJob& stored = plan_.widens ? widened : latent;
    plan_.latent.locate(rows, batch.slots, batch.head, stored);

    for_each_group(rows, [&](int first, int count) {
      // The rotation computes while the latents' stores drain.
      plan_.latent.store(stored, first, count);
      if (key_width == 0) return;
      if (plan_.rotate != nullptr) plan_.rotate(rotation, first, count);
      plan_.key.store(key, first, count);
    });
    if (!with_outputs) return;
    copy_out(plan_.key_out, key, write_.key_out, batch);
    copy_out(plan_.latent_out, latent, write_.latent_out, batch);
  }

  // The ends of the widened rows, by way of a copy.
  void rotate_latents(RotateJob job, int rows) const {
    job.out = wide_ + write_.normed.width - job.width;
    job.out_pitch = write_.normed.width;
    to_fp32(plan_.copy, fp32_rows(job.out, job.out_pitch), unrotated_, job.width, rows);
    job.x = fp32_rows(unrotated_, job.width);
    for_each_group(rows, [&](int first, int count) { plan_.rotate(job, first, count); });
  }

  void to_fp32(StoreRows kernel, const Rows& from, float* to, int64_t width, int rows) const {
    if (width == 0) return;
    StoreJob job;
    job.x = from;
    job.width = width;
    job.gamma = latent_.gamma;
    job.epsilon = latent_.epsilon;
    job.spare = latent_.spare;
    job.store_at(to, width * int64_t{sizeof(float)}, rows);
    for_each_group(rows, [&](int first, int count) { kernel(job, first, count); });
  }

  void copy_out(StoreRows kernel, StoreJob job, const TokenRows& out, const Batch& batch) const {
    if (out.width == 0) return;
    job.chunk_stride = kChunkBytes;
    job.store_at(first_row(out, batch), stride_of(out), batch.count);
    for_each_group(batch.count, [&](int first, int count) { kernel(job, first, count); });
  }

  const WritePlan& plan_;
  const FusedWrite& write_;
  RowReader normed_;
  RowReader other_;
  RowReader cos_;
  RowReader sin_;
  float* key_;
  float* unrotated_;
  float* wide_;
  StoreJob latent_;  // outlives a batch, since its kernel measures ahead
};

}  // namespace

size_t fused_write_workspace(const FusedWrite& write, int threads) {
  if (is_empty(write)) return 0;
  Arena arena;
  const WritePlan plan(write, threads, arena);
  return arena.size() + plan.workers * bytes_of<WriteWorker>(plan);
}

void fused_write(const FusedWrite& write, const Context& context) {
  if (is_empty(write)) return;
  Arena arena(context.workspace);
  WritePlan plan(write, context.threads, arena);
  plan.prepare();
  parallel_with<WriteWorker>(plan, arena, context, plan.workers, write.tokens(),
                             [&](WriteWorker& worker, int64_t begin, int64_t end) {
                               worker.write_tokens(begin, end, static_cast<bool>(write.key_out));
                             });
  if (plan.slots.turn_to_held_back())
    WriteWorker(plan, arena).write_tokens(0, write.tokens(), false);
}

}  // namespace latentops::cpu
