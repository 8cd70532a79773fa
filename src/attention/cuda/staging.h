// Brings blocks of keys into shared memory as rows of T, a block ahead of the arithmetic.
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
  int64_t slot;  // negative for an absent key
};
using Stage = StagedRow[kBlockKeys];

// Whether cp.async can move a source's rows, and they fit in a stage.
LATENTOPS_ANYWHERE inline bool can_copy(const Rows& source) {
  return source.alignment == 16 && source.size <= 2 && source.bytes % 16 == 0;
}

// DeepSeek V3.2's latents, as decode() would give them. This needs no branch for each octet.
template <class T, class Stored>
__device__ void decode_groups(const Source& source, const Source::Place& place,
                              const uint16_t* copied, uint16_t* to, int sharers) {
#pragma unroll 1
  for (int column = thread() % sharers * kOctet; column < source.width; column += kScaleGroup) {
    const float scale = source.group_scale_at(place, column);
#pragma unroll 1
    for (int near = column; near < column + kScaleGroup / 2; near += kOctet * sharers) {
#pragma unroll
      for (int at = near; at < near + kScaleGroup; at += kScaleGroup / 2)
        store_aligned<2>(to + at,
                         pack<T>(unpack<Stored>(load_aligned<1>(copied + at / 2)) * scale));
    }
  }
}

// One of `sharers` threads decodes its octets of a key.
template <class T>
__device__ void decode(const Source& source, int64_t slot, const uint16_t* copied, uint16_t* to,
                       int sharers) {
  const Source::Place place = slot < 0 ? Source::Place{} : source.place(slot);
  if (slot >= 0 && source.has_group_scales() && can_copy(source)) {
    if (source.type == DType::int8)
      return decode_groups<T, int8_t>(source, place, copied, to, sharers);
    return decode_groups<T, Fp8E4M3>(source, place, copied, to, sharers);
  }
#pragma unroll 1
  for (int column = thread() % sharers * kOctet; column < padded(source.width);
       column += kOctet * sharers) {
    Octet values{};
    if (slot >= 0 && column < source.width) {
      values = visit<Types::stored>(source.type, [&](auto value) {
        const auto* const all = reinterpret_cast<const decltype(value)*>(copied);
        return unpack<decltype(value)>(can_copy(source)
                                           ? load_aligned<sizeof value>(all + column)
                                           : source.load_bytes<sizeof value>(place.values, column));
      });
      values = source.decoded(values, place, column);
    }
    store_aligned<2>(to + column, pack<T>(values));
  }
}

// A few neighbouring threads share each key.
//
// Rows that are stored as T are copied to the two stages in turn. With kConverts, the stored bytes
// are copied to the first stage, and decoded from there into the second. That kernel has no
// registers to spare, so it reads only the first cache; see fits_tensor_cores().
template <class T, bool kConverts>
class Staging {
 public:
  __device__ Staging(const AttentionJob& job, const Task& task, Stage* stages)
      : job_(job),
        task_(task),
        stages_(stages),
        sharers_(static_cast<int>(blockDim.x) / kBlockKeys) {
    fetch(task.begin, slot_in(task.begin), stages_[0]);
  }

  // Free until the first call of arrive().
  __device__ Stage& spare() const { return stages_[1]; }

  // Waits for the block that starts at key `first`, and starts on the next. It has a barrier, so
  // after it no thread is reading the last.
  __device__ const Stage& arrive(int first) {
    const int64_t next_slot = slot_in(first + kBlockKeys);
    const int number = kConverts ? 1 : (first - task_.begin) / kBlockKeys % 2;
    wait_for_copies<0>();
    __syncthreads();
    if constexpr (kConverts) {
      const StagedRow& copied = stages_[0][key()];
      StagedRow& row = stages_[1][key()];
#pragma unroll 1
      for (int segment = 0; segment < 2; ++segment)
        decode<T>(keys_at(first)[segment], copied.slot, copied.values + start_of(segment),
                  row.values + start_of(segment), sharers_);
      if (first_piece() == 0) row.slot = copied.slot;
      __syncthreads();
    }
    if (first + kBlockKeys < task_.end) fetch(first + kBlockKeys, next_slot, stages_[1 - number]);
    return stages_[number];
  }

 private:
  __device__ int key() const { return thread() / sharers_; }
  __device__ int first_piece() const { return thread() % sharers_; }
  __device__ int start_of(int segment) const {
    return segment * padded(job_.operands.keys[0][0].width);
  }

  __device__ const Source* keys_at(int first) const {
    return kConverts ? job_.operands.keys[0] : job_.keys_at(first);
  }

  __device__ int64_t slot_in(int first) const {
    return first < task_.end ? job_.keys_of.slot_of(task_.query, first + key()) : Indices::kSkipped;
  }

  __device__ void fetch(int first, int64_t slot, Stage& stage) const {
    StagedRow& row = stage[key()];
#pragma unroll
    for (int segment = 0; segment < 2; ++segment) {
      const Source& source = keys_at(first)[segment];
      if (source.width == 0 || (kConverts && !can_copy(source))) continue;
      auto* const to = reinterpret_cast<std::byte*>(row.values + start_of(segment));
      const int stored = slot < 0 ? 0 : source.bytes;
      const std::byte* const from = slot < 0 ? nullptr : source.layout.row(slot, 0);
      int byte = 16 * first_piece();
      for (; byte < stored; byte += 16 * sharers_)
        copy_async(to + byte, from + source.layout.unstrided_offset_of(byte));
      // An absent key has no weight, but 0 * NaN would not be 0.
      for (; !kConverts && byte < 2 * padded(source.width); byte += 16 * sharers_)
        store_aligned<2>(to + byte, {});
      if (kConverts && slot >= 0 && source.has_group_scales())
        prefetch(source.place(slot).group_scales);
    }
    if (first_piece() == 0) row.slot = slot;
    commit_copies();
  }

  const AttentionJob& job_;
  const Task& task_;
  Stage* stages_;
  int sharers_;
};

}  // namespace latentops::cuda
