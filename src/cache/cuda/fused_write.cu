// Half a warp for each row. Tokens are independent, so two with one slot may each write part of it.
#include "cache/fused_write.h"

#include "cuda/launch.h"
#include "rows/cuda/any_source.h"
#include "rows/cuda/rms_norm.h"
#include "rows/cuda/rotation.h"

namespace latentops::cuda {
namespace {

constexpr int kThreads = 128;

// A batch is a page, and a token a row of it.
Rows rows_of(const TokenRows& rows) {
  const CacheLayout layout{.data = rows.data,
                           .page_stride = rows.batch_stride,
                           .row_stride = rows.token_stride,
                           .head_stride = rows.head_stride};
  return {Rows::spaced(layout, rows.type, rows.width, rows.value_stride), rows.type, rows.width};
}

struct Job {
  int64_t rows;
  int64_t heads;
  int64_t length;
  Indices index;
  Indexing indexing;
  int64_t capacity;
  int64_t blocks_of_batch;
  Indices positions;
  int64_t position_count;

  RmsNorm norm;
  bool norms_key;  // and not the latent
  Rotation rotation;
  Rows key, latent, cos, sin;
  Source key_part, latent_part;
  Rows key_out, latent_out;
};

struct Token {
  int64_t number;
  int64_t batch;
  int64_t position;
  int64_t head;

  __device__ std::byte* in(const Rows& rows) const {
    return rows.layout.row(batch, position, head);
  }
};

__device__ int64_t slot_of(const Job& job, const Token& token) {
  const int64_t page_size = job.latent_part.layout.page_size;
  if (job.indexing == Indexing::slot) return job.index.below(job.capacity, token.number);
  if (job.indexing == Indexing::row_of_batch) {
    const int64_t row = job.index.below(page_size, token.number);
    return row < 0 ? row : token.batch * page_size + row;
  }
  const Division block = divide(token.position, page_size);
  const int64_t any =
      job.index.below(job.capacity, token.batch * job.blocks_of_batch + block.quotient);
  return any < 0 ? any : divide(any, page_size).quotient * page_size + block.remainder;
}

__device__ void write_latent(const Job& job, const Token& token, int64_t slot, Factors factors) {
  const std::byte* const row = token.in(job.latent);
  const bool is_normed = job.norm && !job.norms_key;
  const auto latent_at = [&](int column) {
    const Octet x = job.latent.load(row, column);
    return is_normed ? job.norm.apply(x, column, factors) : x;
  };
  for (int column = first_column(); column < job.latent_out.width; column += kRowStep)
    job.latent_out.store(token.in(job.latent_out), column, latent_at(column));
  if (slot < 0 || job.latent.width == 0) return;
  const Source::Place place = job.latent_part.place(slot, token.head);
  if (!is_normed && job.latent.type == job.latent_part.type)
    return job.latent.copy(row, job.latent_part, place.values);
  job.latent_part.write_row(place, latent_at);
}

// For a cache with no rotary part, in any format. The rotated end of its row may start in any
// column, so it is computed a value at a time.
__device__ void write_whole_row(const Job& job, const Token& token, const Token& angles,
                                int64_t slot, Factors factors) {
  const auto normed_at = [&](int column) {
    const Octet x = job.latent.load(token.in(job.latent), column);
    return job.norm ? job.norm.apply(x, column, factors) : x;
  };
  const int start = job.latent.width - job.rotation.width;
  const auto unrotated = [&](int number) {
    return normed_at((start + number) / kOctet * kOctet).pick((start + number) % kOctet);
  };
  AnySource(job.latent_part).write_row(job.latent_part.place(slot, token.head), [&](int column) {
    const Octet normed = normed_at(column);
    if (column + kOctet <= start) return normed;
    return Octet::one_by_one([&](int i) {
      const int number = column + i - start;
      if (number < 0 || number >= job.rotation.width) return normed.pick(i);
      return job.rotation.value(number, unrotated, job.cos.value(angles.in(job.cos), number),
                                job.sin.value(angles.in(job.sin), number));
    });
  });
}

__device__ void write_key(const Job& job, const Token& token, const Token& angles, int64_t slot,
                          Factors factors) {
  const std::byte* const row = token.in(job.key);
  const auto key_at = [&](int column) {
    const Octet x = job.key.load(row, column);
    return job.norms_key ? job.norm.apply(x, column, factors) : x;
  };
#pragma unroll 1
  for (int column = first_column(); column < job.key.width; column += kRowStep) {
    const auto cos = [&] { return job.cos.load(angles.in(job.cos), column); };
    const auto sin = [&] { return job.sin.load(angles.in(job.sin), column); };
    const Octet key =
        column < job.rotation.width ? job.rotation.apply(column, key_at, cos, sin) : key_at(column);
    if (job.key_out) job.key_out.store(token.in(job.key_out), column, key);
    if (slot >= 0) job.key_part.write(job.key_part.place(slot, token.head), column, key);
  }
}

template <bool kIsWholeRow>
__global__ void __launch_bounds__(kThreads, kIsWholeRow ? 1 : 5)
    write_rows(const __grid_constant__ Job job) {
  const int64_t row = thread_of_grid() / HalfWarp::kSize;
  if (row >= job.rows) return;
  const Division by_head = divide(row, job.heads);
  const Division by_batch = divide(by_head.quotient, job.length);
  const Token token{by_head.quotient, by_batch.quotient, by_batch.remainder, by_head.remainder};
  job.latent.prefetch_row(token.in(job.latent));
  job.key.prefetch_row(token.in(job.key));

  int64_t slot = slot_of(job, token);
  Token angles = token;
  if (job.positions && slot >= 0) {
    angles.position = job.positions.from_zero_below(job.position_count, token.number);
    if (angles.position < 0) slot = Indices::kSkipped;
  }
  if (slot < 0 && !job.key_out) return;
  job.cos.prefetch_row(angles.in(job.cos));
  job.sin.prefetch_row(angles.in(job.sin));

  const Rows& normed = job.norms_key ? job.key : job.latent;
  const Factors factors =
      job.norm ? job.norm.measure<HalfWarp>(normed, token.in(normed)) : Factors{};
  if constexpr (kIsWholeRow) {
    write_whole_row(job, token, angles, slot, factors);
  } else {
    write_latent(job, token, slot, factors);
    write_key(job, token, angles, slot, factors);
  }
}

}  // namespace

void fused_write(const FusedWrite& write, Queue& queue) {
  const int64_t rows = write.tokens() * write.heads;
  if (rows == 0) return;
  const CacheLayout& layout = write.latent_part.layout;
  const bool has_value = static_cast<bool>(write.value);
  const Job job{.rows = rows,
                .heads = write.heads,
                .length = write.length,
                .index = {write.index, write.index_name, queue},
                .indexing = write.indexing,
                .capacity = layout.capacity(),
                .blocks_of_batch = ceil_div(write.length, std::max<int64_t>(layout.page_size, 1)),
                .positions = {write.positions, "positions", queue},
                .position_count = write.position_count,
                .norm = write.gamma != nullptr ? RmsNorm(*write.gamma, write.epsilon) : RmsNorm(),
                .norms_key = has_value,
                .rotation = {write.style, static_cast<int>(write.cos.width),
                             static_cast<int>(write.rotary_group)},
                .key = rows_of(has_value ? write.normed : write.rotary),
                .latent = rows_of(has_value ? write.value : write.normed),
                .cos = rows_of(write.cos),
                .sin = rows_of(write.sin),
                .key_part = Source(write.key_part),
                .latent_part = Source(write.latent_part),
                .key_out = rows_of(write.key_out),
                .latent_out = rows_of(write.latent_out)};
  const bool is_whole_row = write.rotates_latent() || write.latent_part.groups.are_bytes();
  launch(queue, is_whole_row ? write_rows<true> : write_rows<false>,
         {ceil_div(rows, kThreads / HalfWarp::kSize), kThreads}, job);
}

}  // namespace latentops::cuda
