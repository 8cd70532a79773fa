#pragma once

#include <array>
#include <cstdint>

#include "attention/cpu/key_tile.h"
#include "attention/cpu/schedule.h"

namespace latentops::cpu {

// One thread's tile of a mask, as terms to add to the scores.
class MaskTile {
 public:
  // `mask` may be null, and then nothing else may be called.
  MaskTile(const Tensor* mask, int block, Arena& arena);

  void prepare() { reader_.prepare(DType::fp32); }

  // False if none of the task's rows sees any key of the tile.
  bool load(const Task& task, int64_t group, const KeyTile& tile);

  // A flag for each key that some row sees; null if that is all of them.
  const uint8_t* seen() const { return all_seen_ ? nullptr : seen_.data(); }
  // Laid out as a panel's scores. They last until the next call.
  const float* terms(const TileKernels& kernels, int first_row, int width, int count) const;

 private:
  static constexpr int64_t kPitch = decoded_pitch(kTileKeys);

  CachePart part_;
  PartReader reader_;
  float* rows_;
  float* panel_;
  std::array<uint8_t, kTileKeys> seen_{};
  bool all_seen_ = true;
};

}  // namespace latentops::cpu
