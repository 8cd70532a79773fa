// x is first put into tiles, unless the kernel can read it where it lies. Then each task multiplies
// one tile by one strip of rows. Only a few tokens with a column-major weight go another way, in
// bands.
#include "ops/linear/op.h"
#include "ops/linear/schedule.h"
#include "weights/cpu/tasks.h"

namespace latentops::ops::linear {
namespace {

using weights::TokenTile;

// A result this large, and its residual, are unlikely to be in a cache. With a short K they then
// take as long to arrive as the product takes to compute, so it prefetches them.
constexpr int64_t kLargeResultBytes = 4 << 20;

// Each head has its own x, so with more heads a wave has fewer tokens.
int64_t wave_tokens(const Heads& heads) {
  return std::max<int64_t>(weights::kWaveTokens / heads.count() / 4 * 4, weights::kMostTileTokens);
}

// Tokens [first_token, first_token + tokens) of a call.
struct Wave {
  Wave(const Heads& given, const weights::Product& way, int64_t first, int threads, Arena& arena)
      : heads(given),
        product(way),
        first_token(first),
        tokens(std::min(heads.tokens() - first, wave_tokens(heads))),
        schedule(heads.count(), tokens, heads.rows, product.matrices().bytes(heads.rows),
                 product.most_tile_tokens(), threads),
        is_in_place(!heads.has_head_axis && product.reads_in_place(heads.x, heads.tokens())),
        prefetches_results(
            !heads.has_head_axis && !weights::is_memory_bound(schedule.tile_tokens) &&
            heads.tokens() * heads.rows * size_of(heads.x.dtype) >= kLargeResultBytes),
        tiles(arena.take(product.tiles_bytes(heads.count() * tokens))),
        shares(schedule.workers, arena) {}

  TokenTile tile(int64_t head, int64_t number) const {
    const int64_t first = number * schedule.tile_tokens;
    const auto size = static_cast<int>(std::min<int64_t>(schedule.tile_tokens, tokens - first));
    if (!is_in_place)
      return {tiles + (head * tokens + first) * product.token_bytes(), size, heads.tokens()};
    const RowWalk<1> walk({&heads.x}, first_token + first);
    return {walk.row(0), size, heads.tokens(), walk.stride(0)};
  }

  const Heads& heads;
  const weights::Product& product;
  int64_t first_token;
  int64_t tokens;
  LinearSchedule schedule;
  bool is_in_place;  // x itself serves as the tiles
  bool prefetches_results;
  std::byte* tiles;
  cpu::Shares shares;
};

void fill_tiles(const Wave& wave, const Context& context) {
  const int64_t rows = wave.heads.count() * wave.tokens;
  const int workers = cpu::workers_for(rows, wave.heads.weight.columns * 8, context.threads);
  parallel_for(context, workers, rows, [&](int /*worker*/, int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t head = begin / wave.tokens;
      const Tensor x = wave.heads.head_of(wave.heads.x, head);
      int64_t token = begin % wave.tokens;
      RowWalk<1> walk({&x}, wave.first_token + token);
      for (const int size = wave.schedule.tile_tokens; token < wave.tokens && begin < end;
           ++token, ++begin, walk.advance(1))
        wave.product.write_token(wave.tile(head, token / size), static_cast<int>(token % size), x,
                                 walk.row(0));
    }
  });
}

struct LinearWorker {
  struct Task {
    int64_t head;
    int64_t first_token;
    TokenTile tile;
    weights::PlacedStrip strip;
    std::array<weights::Patch, 2> upcoming;
  };

  LinearWorker(const Wave& given, Arena& arena)
      : wave(given), multiplier(wave.product, wave.schedule.tile_tokens, arena) {}

  void describe(int64_t number, Task& task) const {
    const LinearSchedule& schedule = wave.schedule;
    const int64_t tile = number / schedule.strips.count() % schedule.tiles;
    task.head = number / schedule.strips.count() / schedule.tiles;
    task.first_token = wave.first_token + tile * schedule.tile_tokens;
    task.tile = wave.tile(task.head, tile);
    task.strip.place(wave.product.matrices(), wave.heads.matrix_of(task.head),
                     wave.heads.first_row_of(task.head), schedule.strips,
                     number % schedule.strips.count(), schedule.tile_tokens);
    if (wave.prefetches_results) name_upcoming(task);
  }

  void name_upcoming(Task& task) const {
    const weights::PlacedStrip::Run& run = task.strip.runs().front();
    size_t count = 0;
    for (const Tensor* tensor : {wave.heads.epilogue.residual, &wave.heads.out}) {
      if (tensor == nullptr || tensor->strides[-1] != 1) continue;
      const RowWalk<1> walk({tensor}, task.first_token);
      task.upcoming[count++] = {tensor->dtype, walk.row(0) + run.first_row * size_of(tensor->dtype),
                                walk.stride(0), std::min<int64_t>(task.tile.size, walk.run()),
                                run.rows};
    }
    task.tile.upcoming = std::span(task.upcoming).first(count);
  }

  void finish(const Task& task, float* sums) const {
    const Tensor out = wave.heads.head_of(wave.heads.out, task.head);
    wave.product.store(task.strip, sums, task.tile.size, wave.heads.epilogue, out,
                       task.first_token);
  }

  const Wave& wave;
  weights::Multiplier multiplier;
};

// For a few tokens and a column-major weight. A worker has one run of rows, which it takes in
// bands.
struct BandWorker {
  // So many sums stay in L1.
  static constexpr int64_t kMostSums = 6144;

  static int64_t strips_of(const Wave& wave) {
    return ceil_div(wave.heads.rows, weights::kStripRows);
  }
  static int count(const Wave& wave) {
    return workers_with(1, strips_of(wave), wave.schedule.workers);
  }

  BandWorker(const Wave& given, Arena& arena)
      : wave(given),
        most_strips(ceil_div(kMostSums / weights::kStripRows, std::max<int64_t>(wave.tokens, 1))),
        sums(arena.take<float>(most_strips * wave.tokens * weights::kSumsPitch)) {}

  void multiply(int64_t first_strip, int64_t strips) const {
    using weights::kStripRows;
    const weights::Product& product = wave.product;
    const weights::Matrices& matrices = product.matrices();
    const int64_t first_row = first_strip * kStripRows;
    const weights::BandJob job{.first = matrices.panel(0, first_row / weights::kPanelRows),
                               .pitch = matrices.layout.plain.column_pitch,
                               .rows = std::min(strips * kStripRows, matrices.rows - first_row),
                               .columns = matrices.columns,
                               .x = reinterpret_cast<const float*>(wave.tiles),
                               .x_bytes = product.token_bytes(),
                               .tokens = static_cast<int>(wave.tokens),
                               .sums = sums};
    std::fill(sums, job.sums_of(strips), 0);
    product.kernels().stream_band(matrices.format)(job);
    for (int64_t number = 0; number < strips; ++number) {
      weights::PlacedStrip strip;
      strip.place(first_row + number * kStripRows,
                  std::min<int64_t>(kStripRows, job.rows - number * kStripRows));
      product.store(strip, job.sums_of(number), job.tokens, wave.heads.epilogue, wave.heads.out, 0);
    }
  }

  const Wave& wave;
  int64_t most_strips;  // in a band
  float* sums;
};

void run_bands(const Wave& wave, const Arena& arena, const Context& context) {
  const InterruptCheck interrupt;
  cpu::parallel_with<weights::Spaced<BandWorker>>(
      wave, arena, context, BandWorker::count(wave), BandWorker::strips_of(wave),
      [&](const BandWorker& worker, int64_t begin, int64_t end) {
        const int64_t step = ceil_div(end - begin, ceil_div(end - begin, worker.most_strips));
        for (; begin < end; begin += step, interrupt())
          worker.multiply(begin, std::min(step, end - begin));
      });
}

weights::Product product_of(const Heads& heads) {
  return {heads.weight, heads.activations, heads.x.dtype, cpu::active_level()};
}

}  // namespace

size_t cpu_workspace(const Heads& heads, const Context& context) {
  const weights::Product product = product_of(heads);
  const auto bytes_from = [&](int64_t first_token) {
    Arena arena;
    const Wave wave(heads, product, first_token, context.threads, arena);
    // Which of the two runs depends on the instruction set, and a workspace must suit any.
    const size_t for_tasks = cpu::bytes_of<weights::Spaced<LinearWorker>>(wave);
    const size_t for_bands = product.matrices().format.is_column_major
                                 ? cpu::bytes_of<weights::Spaced<BandWorker>>(wave)
                                 : 0;
    return arena.size() + wave.schedule.workers * std::max(for_tasks, for_bands);
  };
  return weights::bytes_of_waves(heads.tokens(), wave_tokens(heads), bytes_from);
}

void run_on_cpu(const Heads& heads, const Context& context) {
  if (heads.out.elements() == 0) return;
  const weights::Product product = product_of(heads);
  for (int64_t first = 0; first < heads.tokens(); first += wave_tokens(heads)) {
    Arena arena(context.workspace);
    Wave wave(heads, product, first, context.threads, arena);
    if (!wave.is_in_place) fill_tiles(wave, context);
    if (product.streams_bands(heads.tokens())) return run_bands(wave, arena, context);
    wave.shares.deal(wave.schedule.workers,
                     [&](int worker) { return wave.schedule.share_start(worker); });
    weights::run_tasks<LinearWorker>(wave, wave.shares, arena, context);
  }
}

}  // namespace latentops::ops::linear
