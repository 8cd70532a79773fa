// Four steps, each over all the experts at once:
//
//   1. Each token is copied into the tiles of its experts.
//   2. Gate and up are multiplied together. silu(gate) * up goes straight into the next tiles.
//   3. Those are multiplied by down.
//   4. A token's results are weighted and summed, in the order of its ids.
#include <algorithm>
#include <array>
#include <cmath>

#include "core/walk.h"
#include "ops/moe/op.h"
#include "ops/moe/schedule.h"
#include "rows/cpu/float_rows.h"
#include "weights/cpu/tasks.h"

namespace latentops::ops::moe {
namespace {

using weights::kBlockColumns;
using weights::kPanelRows;
using weights::Product;
using weights::Strip;
using weights::TokenTile;

// A product, and every pair's operand for it.
struct Layer {
  TokenTile tile(const ExpertTile& of) const {
    return {tiles + of.first_pair * product.token_bytes(), of.size, of.batch};
  }

  Product product;
  std::byte* tiles = nullptr;
};

// The workspace grows with the pairs of a token and an expert. A wave has no more than this many.
int64_t wave_tokens(const MoeArgs& args) {
  constexpr int64_t kMostPairs = 8192;
  return std::min(weights::kWaveTokens, kMostPairs / std::max<int64_t>(top_k_of(args), 1));
}

// Tokens [first_token, first_token + tokens) of a call.
struct MoeWave {
  MoeWave(const MoeArgs& given, const cpu::Level& level, int64_t first, int threads, Arena& arena)
      : args(given),
        first_token(first),
        tokens(std::min(weights::tokens_of(args.x) - first, wave_tokens(args))),
        gate_up{{args.gate_up, args.activations, args.x.dtype, level}},
        down{{args.down, args.activations, args.x.dtype, level}},
        schedule(sizes(), threads, arena),
        shares(schedule.workers(), arena),
        expert_weights(arena.take<float>(schedule.pairs())) {
    down.tiles = arena.take(down.product.tiles_bytes(schedule.pairs()));
    // The results take the place of the first tiles, which are no longer needed by then.
    const int64_t result_bytes =
        args.expert_ids ? schedule.pairs() * args.down.rows * int64_t{sizeof(float)} : 0;
    gate_up.tiles =
        arena.take(std::max(gate_up.product.tiles_bytes(schedule.pairs()), result_bytes));
  }

  MoeSizes sizes() const {
    return {tokens,
            top_k_of(args),
            weights::matrix_count(args.down),
            args.down.rows,
            args.down.columns,
            gate_up.product.matrices().bytes(args.gate_up.rows) +
                down.product.matrices().bytes(args.down.rows),
            std::min(gate_up.product.most_tile_tokens(), down.product.most_tile_tokens())};
  }

  float* result_of(int64_t pair) const {
    return reinterpret_cast<float*>(gate_up.tiles) + pair * args.down.rows;
  }

  const MoeArgs& args;
  int64_t first_token;
  int64_t tokens;
  Layer gate_up;
  Layer down;
  MoeSchedule schedule;
  cpu::Shares shares;
  float* expert_weights;  // [tokens][top_k]
};

// Writes a row of x into the tile of each of its experts.
void send_token(const MoeWave& wave, int64_t token, const std::byte* row) {
  const Product& product = wave.gate_up.product;
  const int64_t top_k = top_k_of(wave.args);
  TokenTile last_tile;
  int last_place = 0;
  for (int64_t j = 0; j < top_k; ++j) {
    const int32_t pair = wave.schedule.pair_of(token * top_k + j);
    if (pair == MoeSchedule::kSkipped) continue;
    const TokenTile tile = wave.gate_up.tile(wave.schedule.tile_of(pair));
    const auto place = static_cast<int>(pair - wave.schedule.tile_of(pair).first_pair);
    if (last_tile.size > 0 && product.is_integer()) {
      product.copy_rounded(last_tile, last_place, tile, place);
    } else {
      product.write_token(tile, place, wave.args.x, row);
    }
    last_tile = tile;
    last_place = place;
  }
}

void group_tokens(MoeWave& wave, const Context& context) {
  const MoeArgs& args = wave.args;
  const int64_t top_k = top_k_of(args);
  wave.schedule.group([&](int64_t source) {
    return args.expert_ids
               ? index_at(args.expert_ids, wave.first_token + source / top_k, source % top_k)
               : 0;
  });
  const int workers = cpu::workers_for(wave.tokens, top_k * args.down.rows * 8, context.threads);
  parallel_for(context, workers, wave.tokens, [&](int /*worker*/, int64_t begin, int64_t end) {
    RowWalk<1> walk({&args.x}, wave.first_token + begin);
    for (; begin < end; ++begin, walk.advance(1)) send_token(wave, begin, walk.row(0));
  });
}

struct GateWorker {
  struct Task {
    const ExpertTile* tokens;
    TokenTile tile;
    int64_t block;  // of the hidden values
    int64_t rows;
    Strip strip;
    // Whether the panels are gate, up, gate, up, which few tokens read as two unbroken streams.
    // Otherwise the gate's come first.
    bool takes_turns;
    int up_column;  // in the strip's sums, which start with the gate's
  };

  GateWorker(const MoeWave& given, Arena& arena)
      : wave(given),
        multiplier(wave.gate_up.product, wave.schedule.most_tile_tokens(), arena),
        hidden(arena.take<float>(int64_t{wave.schedule.most_tile_tokens()} * kBlockColumns)) {}

  void describe(int64_t number, Task& task) const {
    const int64_t width = wave.args.down.columns;
    const weights::Matrices& matrices = wave.gate_up.product.matrices();
    task.tokens = &wave.schedule.tiles()[number / wave.schedule.gate_strips()];
    task.tile = wave.gate_up.tile(*task.tokens);
    task.block = number % wave.schedule.gate_strips();
    const int64_t first = task.block * kBlockColumns;
    task.rows = std::min<int64_t>(kBlockColumns, width - first);
    task.takes_turns = weights::is_memory_bound(task.tile.size) && width % kBlockColumns == 0;
    task.strip.count = 0;
    const int64_t step = task.takes_turns ? kPanelRows : task.rows;
    for (int64_t row = first; row < first + task.rows; row += step) {
      append_panels(task.strip, matrices, task.tokens->expert, row, step);
      const int column =
          append_panels(task.strip, matrices, task.tokens->expert, width + row, step);
      if (row == first) task.up_column = column;
    }
    make_even(task.strip);
  }

  void finish(const Task& task, const float* sums) const {
    const Product& down = wave.down.product;
    const float limit =
        std::isnan(wave.args.limit) ? kInfinity : static_cast<float>(wave.args.limit);
    down.kernels().gate(sums, sums + task.up_column, task.takes_turns ? 2 * kPanelRows : kPanelRows,
                        task.tile.size, limit, hidden);
    for (int t = 0; t < task.tile.size; ++t) {
      float* const block = hidden + int64_t{t} * kBlockColumns;
      std::fill(block + task.rows, block + kBlockColumns, 0);
      down.write_blocks(wave.down.tile(*task.tokens), t, task.block, 1, block);
    }
  }

  const MoeWave& wave;
  weights::Multiplier multiplier;
  float* hidden;
};

struct DownWorker {
  struct Task {
    int64_t first_pair;
    TokenTile tile;
    weights::PlacedStrip strip;
  };

  DownWorker(const MoeWave& given, Arena& arena)
      : wave(given),
        strips(wave.schedule.down_strips()),
        multiplier(wave.down.product, wave.schedule.most_tile_tokens(), arena) {}

  void describe(int64_t number, Task& task) const {
    const ExpertTile& tokens = wave.schedule.tiles()[number / strips.count()];
    task.first_pair = tokens.first_pair;
    task.tile = wave.down.tile(tokens);
    task.strip.place(wave.down.product.matrices(), tokens.expert, 0, strips,
                     number % strips.count(), tokens.size);
  }

  // A gated MLP has nothing to sum, and its pairs are its tokens.
  void finish(const Task& task, float* sums) const {
    const MoeArgs& args = wave.args;
    const Tensor to = args.expert_ids ? Tensor(wave.result_of(0), DType::fp32,
                                               {wave.schedule.pairs(), args.down.rows})
                                      : args.out;
    wave.down.product.store(task.strip, sums, task.tile.size, {}, to,
                            task.first_pair + (args.expert_ids ? 0 : wave.first_token));
  }

  const MoeWave& wave;
  weights::Strips strips;
  weights::Multiplier multiplier;
};

template <class Worker>
void multiply_tiles(MoeWave& wave, int64_t strips, const Arena& arena, const Context& context) {
  wave.shares.deal(wave.schedule.workers(),
                   [&](int worker) { return wave.schedule.share_start(strips, worker); });
  weights::run_tasks<Worker>(wave, wave.shares, arena, context);
}

void sum_results(const MoeWave& wave, const Context& context) {
  constexpr int64_t kSpan = 1024;
  const MoeArgs& args = wave.args;
  const int64_t top_k = top_k_of(args);
  const int64_t spans = ceil_div(args.down.rows, kSpan);
  cpu::fill_table(args.expert_weights.slice(0, wave.first_token, wave.first_token + wave.tokens),
                  wave.schedule.pairs(), wave.expert_weights);
  const int workers = cpu::workers_for(wave.tokens * spans, top_k * kSpan * int64_t{sizeof(float)},
                                       context.threads);
  const auto sum_spans = [&](int /*worker*/, int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t token = item / spans;
      const int64_t first = item % spans * kSpan;
      const int64_t count = std::min(kSpan, args.down.rows - first);
      std::array<float, kSpan> total{};
      for (int64_t source = token * top_k; source < (token + 1) * top_k; ++source) {
        const int32_t pair = wave.schedule.pair_of(source);
        if (pair == MoeSchedule::kSkipped) continue;
        const float* const result = wave.result_of(pair) + first;
        const float weight = wave.expert_weights[source];
        for (int64_t d = 0; d < count; ++d) total[d] += weight * result[d];
      }
      std::byte* const row = static_cast<std::byte*>(args.out.data) +
                             (wave.first_token + token) * byte_stride(args.out, -2);
      wave.down.product.kernels().store(total.data(), nullptr, count, args.out.dtype,
                                        row + first * size_of(args.out.dtype));
    }
  };
  parallel_for(context, workers, wave.tokens * spans, sum_spans);
}

}  // namespace

size_t cpu_workspace(const MoeArgs& args, const Context& context) {
  const auto bytes_from = [&](int64_t first_token) {
    Arena arena;
    const MoeWave wave(args, cpu::active_level(), first_token, context.threads, arena);
    return arena.size() +
           wave.schedule.workers() * std::max(cpu::bytes_of<weights::Spaced<GateWorker>>(wave),
                                              cpu::bytes_of<weights::Spaced<DownWorker>>(wave));
  };
  return weights::bytes_of_waves(weights::tokens_of(args.x), wave_tokens(args), bytes_from);
}

void run_on_cpu(const MoeArgs& args, const Context& context) {
  if (args.out.elements() == 0) return;
  const cpu::Level& level = cpu::active_level();
  for (int64_t first = 0; first < weights::tokens_of(args.x); first += wave_tokens(args)) {
    Arena arena(context.workspace);
    MoeWave wave(args, level, first, context.threads, arena);
    group_tokens(wave, context);
    multiply_tiles<GateWorker>(wave, wave.schedule.gate_strips(), arena, context);
    multiply_tiles<DownWorker>(wave, wave.schedule.down_strips().count(), arena, context);
    if (args.expert_ids) sum_results(wave, context);
  }
}

}  // namespace latentops::ops::moe
