// The loop of an operator that makes each output row from one row of each input.
#pragma once

#include <array>
#include <utility>

#include "core/arena.h"
#include "core/walk.h"
#include "cpu/parallel.h"
#include "rows/cpu/float_rows.h"

namespace latentops::cpu {

// The inputs broadcast to the output's shape, and have its width. With `picks`, all but the first
// are tables [rows, width] instead, and that index, which broadcasts likewise, names their rows.
template <size_t kInputs>
class RowMap {
 public:
  // The store job comes with its width, spare row and destinations.
  struct Batch {
    int count = 0;
    std::array<Rows, kInputs> inputs;
    StoreJob store;
    float* buffer = nullptr;  // as many fp32 rows, and room for a few vectors after them
  };

  RowMap(const std::array<const Tensor*, kInputs>& inputs, const Tensor& out, int threads,
         const Tensor* picks = nullptr)
      : inputs_(inputs),
        out_(out),
        picks_(picks),
        width_(inputs[0]->elements() == 0 ? 0 : inputs[0]->shape[-1]),
        rows_(width_ == 0 ? 0 : inputs[0]->elements() / width_),
        row_bytes_(width_ * size_of(inputs[0]->dtype)),
        batch_(batch_size(rows_, width_)),
        workers_(workers_for(rows_, row_bytes_, threads)) {}

  // 0 if there is nothing to do.
  int64_t width() const { return width_; }

  size_t workspace_size() const { return workers_ * worker_bytes(); }

  // The kernel that stores rows of `from` into the output.
  StoreRows store_from(DType from, bool normalises) const {
    return kernels_for<RowKernels>().store({.from = from,
                                            .to = out_.dtype,
                                            .normalises = normalises,
                                            .is_plain = output_mode(out_) == StoreMode::cached});
  }

  // Calls body(Batch&) until every row is done.
  template <class Body>
  void run(const Context& context, const Arena& arena, Body body) const {
    if (rows_ == 0) return;
    const auto& kernels = kernels_for<RowKernels>();
    const size_t share = worker_bytes();
    parallel_for(context, workers_, rows_, [&](int worker, int64_t begin, int64_t end) {
      Arena own = arena;
      own.skip(worker * share);
      Walk walk = walk_from(out_, begin);
      Batch batch;
      const auto readers = lay_out(walk, own, batch, std::make_index_sequence<kInputs>{});
      batch.store.mode = output_mode(out_);
      while (begin < end) {
        const auto count = static_cast<int>(std::min({int64_t{batch_}, walk.run(), end - begin}));
        batch.count = count;
        batch.store.store_at(walk.row(0), walk.stride(0), count);
        for (size_t i = 0; i < kInputs; ++i)
          batch.inputs[i] = is_table(i) ? pick(i, readers[i], walk, count)
                                        : readers[i].read(walk.row(i + 1), count, walk.run());
        body(batch);
        walk.advance(count);
        begin += count;
      }
      kernels.fence();
    });
  }

 private:
  using Walk = RowWalk<kInputs + 1>;

  bool is_table(size_t input) const { return input > 0 && picks_ != nullptr; }

  // In a table's place, the walk follows the index.
  Walk walk_from(const Tensor& out, int64_t row) const {
    std::array<const Tensor*, kInputs + 1> tensors{&out};
    for (size_t i = 0; i < kInputs; ++i) tensors[i + 1] = is_table(i) ? picks_ : inputs_[i];
    return {tensors, row};
  }

  // Rows that share an entry of the index, as a token's heads do, share one copy of its row.
  Rows pick(size_t input, const RowReader& reader, const Walk& walk, int count) const {
    const int64_t stride = walk.stride(input + 1);
    const int distinct = stride == 0 ? 1 : count;
    std::array<int64_t, kMaxBatch> numbers;
    for (int r = 0; r < distinct; ++r)
      numbers[r] = index_from(picks_->dtype, walk.row(input + 1) + r * stride);
    const Rows rows =
        reader.pick(static_cast<const std::byte*>(inputs_[input]->data), distinct, numbers.data());
    return {.data = rows.data, .stride = stride == 0 ? 0 : rows.stride, .count = count};
  }

  RowReader reader_of(size_t input, const Walk& walk, Arena& arena) const {
    const Tensor& tensor = *inputs_[input];
    const int64_t row_stride = is_table(input) ? byte_stride(tensor, -2) : walk.stride(input + 1);
    return RowReader(tensor.dtype, width_, row_stride, byte_stride(tensor, -1), rows_, batch_,
                     arena, is_table(input));
  }

  template <size_t... kEach>
  auto lay_out(const Walk& walk, Arena& arena, Batch& batch,
               std::index_sequence<kEach...> /*inputs*/) const {
    batch.store.width = width_;
    batch.store.spare = arena.take(width_ * int64_t{sizeof(float)});
    batch.buffer = arena.take<float>(batch_ * width_ + padded_width(1));
    return std::array{reader_of(kEach, walk, arena)...};
  }

  size_t worker_bytes() const {
    Arena arena;
    Batch batch;
    // The output may be absent or wrong while a workspace is being sized.
    lay_out(walk_from(*inputs_[0], 0), arena, batch, std::make_index_sequence<kInputs>{});
    return arena.size();
  }

  std::array<const Tensor*, kInputs> inputs_;
  const Tensor& out_;
  const Tensor* picks_;
  int64_t width_;
  int64_t rows_;
  int64_t row_bytes_;
  int batch_;
  int workers_;
};

}  // namespace latentops::cpu
