// Brings tiles of keys into shared memory as rows of T, a tile ahead of the arithmetic.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/cuda/job.h"

namespace latentops::cuda {

// The depth of a matrix instruction. Each segment of a row is padded with zeros to a multiple.
inline constexpr int kStep = 16;
inline constexpr int kMostDepth = 576;

LATENTOPS_ANYWHERE inline int padded(int width) { return (width + kStep - 1) / kStep * kStep; }

// The last 16 bytes spread eight rows over all the banks.
struct alignas(16) StagedRow {
  uint16_t values[kMostDepth];
  bool is_present;
};
using Stage = StagedRow[kTileKeys];

// A few neighbouring threads share each key.
//
// Rows that are stored as T are copied to the two stages in turn. With kConverts, the stored bytes
// are copied to the first stage, and decoded from there into the second.
template <class T, bool kConverts>
class Staging {
 public:
  __device__ Staging(const AttentionJob& job, const Task& task, Stage* stages)
      : job_(job),
        task_(task),
        stages_(stages),
        sharers_(static_cast<int>(blockDim.x) / kTileKeys) {
    fetch(slot_ = slot_in(task.begin), stages_[0]);
  }

  // Free until the first call of arrive().
  __device__ Stage& spare() const { return stages_[1]; }

  // Waits for the tile that starts at key `first`, and starts on the next. It has a barrier, so
  // after it no thread is reading the last.
  __device__ const Stage& arrive(int first) {
    const int64_t next_slot = slot_in(first + kTileKeys);
    const int number = kConverts ? 1 : (first - task_.begin) / kTileKeys % 2;
    wait_for_copies<0>();
    __syncthreads();
    if constexpr (kConverts) {
      decode(stages_[0][key()], stages_[1][key()]);
      __syncthreads();
    }
    if (first + kTileKeys < task_.end) fetch(slot_ = next_slot, stages_[1 - number]);
    return stages_[number];
  }

  // Whether cp.async can move a part's rows, and they fit in a stage.
  LATENTOPS_ANYWHERE static bool can_copy(const Rows& part) {
    return part.alignment == 16 && part.size <= 2 && part.bytes % 16 == 0;
  }

 private:
  __device__ int key() const { return thread() / sharers_; }
  __device__ int first_piece() const { return thread() % sharers_; }
  __device__ int start_of(int segment) const {
    return segment * padded(job_.operands.keys[0].width);
  }

  __device__ int64_t slot_in(int first) const {
    return first < task_.end ? job_.keys_of.slot_of(task_.query, first + key()) : Indices::kSkipped;
  }

  __device__ void fetch(int64_t slot, Stage& stage) const {
    StagedRow& row = stage[key()];
#pragma unroll
    for (int segment = 0; segment < 2; ++segment) {
      const Part& part = job_.operands.keys[segment];
      if (part.width == 0 || (kConverts && !can_copy(part))) continue;
      auto* const to = reinterpret_cast<std::byte*>(row.values + start_of(segment));
      const int stored = slot < 0 ? 0 : part.bytes;
      const std::byte* const from = slot < 0 ? nullptr : part.layout.row(slot, 0);
      int byte = 16 * first_piece();
      for (; byte < stored; byte += 16 * sharers_)
        copy_async(to + byte, from + part.layout.unstrided_offset_of(byte));
      // An absent key has no weight, but 0 * NaN would not be 0.
      for (; !kConverts && byte < 2 * padded(part.width); byte += 16 * sharers_)
        store_aligned<2>(to + byte, {});
      if (kConverts && slot >= 0 && part.has_tiles()) prefetch(part.place(slot).tile_scales);
    }
    if (!kConverts && first_piece() == 0) row.is_present = slot >= 0;
    commit_copies();
  }

  __device__ void decode(const StagedRow& stored, StagedRow& row) const {
#pragma unroll 1
    for (int segment = 0; segment < 2; ++segment) {
      const Part& part = job_.operands.keys[segment];
      if (part.width == 0) continue;
      const Part::Place place = slot_ < 0 ? Part::Place{} : part.place(slot_);
      const auto* const copied =
          reinterpret_cast<const std::byte*>(stored.values + start_of(segment));
#pragma unroll 1
      for (int column = kOctet * first_piece(); column < padded(part.width);
           column += kOctet * sharers_) {
        Octet values{};
        if (slot_ >= 0 && column < part.width) {
          values = visit<Types::stored>(part.type, [&](auto value) {
            constexpr int kSize = sizeof value;
            return unpack<decltype(value)>(can_copy(part)
                                               ? load_aligned<kSize>(copied + sizeof value * column)
                                               : part.load_bytes<kSize>(place.values, column));
          });
          values = part.decoded(values, place, column);
        }
        store_aligned<2>(row.values + start_of(segment) + column, pack<T>(values));
      }
    }
    if (first_piece() == 0) row.is_present = slot_ >= 0;
  }

  const AttentionJob& job_;
  const Task& task_;
  Stage* stages_;
  int sharers_;
  int64_t slot_;  // of this thread's key, in the tile that is on its way
};

}  // namespace latentops::cuda
