// x is first put into tiles, in the form that the kernel reads. Then each task multiplies one tile
// by one strip of rows.
#include "ops/linear/op.h"
#include "ops/linear/schedule.h"
#include "weights/cpu/tasks.h"

namespace latentops::ops::linear {
namespace {

using weights::TokenTile;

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
        tiles(arena.take(product.tiles_bytes(heads.count() * tokens))),
        shares(schedule.workers, arena) {}

  TokenTile tile(int64_t head, int64_t number) const {
    const int64_t first = number * schedule.tile_tokens;
    return {tiles + (head * tokens + first) * product.token_bytes(),
            static_cast<int>(std::min<int64_t>(schedule.tile_tokens, tokens - first)),
            heads.tokens()};
  }

  const Heads& heads;
  const weights::Product& product;
  int64_t first_token;
  int64_t tokens;
  LinearSchedule schedule;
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
  }

  void finish(const Task& task, float* sums) const {
    const Tensor out = wave.heads.head_of(wave.heads.out, task.head);
    wave.product.store(task.strip, sums, task.tile.size, wave.heads.epilogue, out,
                       task.first_token);
  }

  const Wave& wave;
  weights::Multiplier multiplier;
};

weights::Product product_of(const Heads& heads) {
  return {heads.weight, heads.activations, heads.x.dtype, cpu::active_level()};
}

}  // namespace

size_t cpu_workspace(const Heads& heads, const Context& context) {
  const weights::Product product = product_of(heads);
  const auto bytes_from = [&](int64_t first_token) {
    Arena arena;
    const Wave wave(heads, product, first_token, context.threads, arena);
    return arena.size() +
           wave.schedule.workers * cpu::bytes_of<weights::Spaced<LinearWorker>>(wave);
  };
  return weights::bytes_of_waves(heads.tokens(), wave_tokens(heads), bytes_from);
}

void run_on_cpu(const Heads& heads, const Context& context) {
  if (heads.out.elements() == 0) return;
  const weights::Product product = product_of(heads);
  for (int64_t first = 0; first < heads.tokens(); first += wave_tokens(heads)) {
    Arena arena(context.workspace);
    Wave wave(heads, product, first, context.threads, arena);
    fill_tiles(wave, context);
    wave.shares.deal(wave.schedule.workers,
                     [&](int worker) { return wave.schedule.share_start(worker); });
    weights::run_tasks<LinearWorker>(wave, wave.shares, arena, context);
  }
}

}  // namespace latentops::ops::linear
