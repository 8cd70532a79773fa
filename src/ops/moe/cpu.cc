// Three steps, each over all the experts at once:
//
//   1. Each token is copied into the tiles of its experts.
//   2. Gate and up are multiplied together. silu(gate) * up goes straight into the next tiles.
//   3. Those are multiplied by down, weighted and summed.
#include <algorithm>
#include <array>
#include <cmath>

#include "core/walk.h"
#include "cpu/parallel.h"
#include "cpu/shares.h"
#include "ops/moe/op.h"
#include "ops/moe/schedule.h"
#include "rows/cpu/float_rows.h"
#include "weights/cpu/multiplier.h"

namespace latentops::ops::moe {
namespace {

using weights::kBlockColumns;
using weights::kStripRows;
using weights::kSumsPitch;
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

// Tokens [first_token, first_token + tokens) of a call.
struct MoeWave {
  MoeWave(const MoeArgs& given, const cpu::Level& level, int64_t first, int threads, Arena& arena)
      : args(given),
        first_token(first),
        tokens(std::min(weights::tokens_of(args.x) - first, weights::kWaveTokens)),
        gate_up{{args.gate_up, args.activations, args.x.dtype, level}},
        down{{args.down, args.activations, args.x.dtype, level}},
        schedule(sizes(), threads, arena),
        shares(schedule.workers(), arena),
        expert_weights(arena.take<float>(schedule.pairs())) {
    gate_up.tiles = gate_up.product.take_tiles(arena, schedule.pairs());
    down.tiles = down.product.take_tiles(arena, schedule.pairs());
  }

  MoeSizes sizes() const {
    return {tokens, top_k_of(args), args.down.data.shape[0], args.down.rows, args.down.columns,
            gate_up.product.matrices().bytes(args.gate_up.rows) + down.product.matrices().bytes(args.down.rows),
            std::min(gate_up.product.most_tile_tokens(), down.product.most_tile_tokens())};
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

void group_tokens(MoeWave& wave, const Context& context) {
  const MoeArgs& args = wave.args;
  const int64_t top_k = top_k_of(args);
  wave.schedule.group([&](int64_t source) {
    return args.expert_ids ? index_at(args.expert_ids, wave.first_token + source / top_k, source % top_k) : 0;
  });
  if (args.expert_ids) {
    cpu::fill_table(args.expert_weights.slice(0, wave.first_token, wave.first_token + wave.tokens), wave.schedule.pairs(), wave.expert_weights);
  } else {
    std::fill_n(wave.expert_weights, wave.tokens, 1);
  }
  const int workers = cpu::workers_for(wave.tokens, top_k * args.down.rows * 8, context.threads);
  parallel_for(context, workers, wave.tokens, [&](int /*worker*/, int64_t begin, int64_t end) {
    RowWalk<1> walk({&args.x}, wave.first_token + begin);
    for (int64_t token = begin; token < end; ++token, walk.advance(1)) {
      for (int64_t j = 0; j < top_k; ++j) {
        const int32_t pair = wave.schedule.pair_of(token * top_k + j);
        if (pair == MoeSchedule::kSkipped) continue;
        const ExpertTile& tile = wave.schedule.tile_of(pair);
        wave.gate_up.product.write_token(wave.gate_up.tile(tile), static_cast<int>(pair - tile.first_pair), args.x, walk.row(0));
      }
    }
  });
}

class GateWorker {
 public:
  GateWorker(const MoeWave& wave, Arena& arena)
      : wave_(wave),
        multiplier_(wave.gate_up.product, wave.schedule.most_tile_tokens(), arena),
        hidden_(arena.take<float>(int64_t{wave.schedule.most_tile_tokens()} * kBlockColumns)) {}

  void run(int64_t number, bool is_last, const InterruptCheck& interrupt) {
    const Task task = task_of(number);
    const int tokens = task.tile.size;
    const float* const sums = multiplier_.multiply(task.strip, is_last ? Strip{} : task_of(number + 1).strip,
                                                   wave_.gate_up.tile(task.tile), 0, tokens);
    const double limit = wave_.args.limit;
    const Product& down = wave_.down.product;
    down.kernels().gate(sums, sums + task.up_column, tokens, std::isnan(limit) ? kInfinity : static_cast<float>(limit), hidden_);
    for (int t = 0; t < tokens; ++t) {
      float* const block = hidden_ + int64_t{t} * kBlockColumns;
      std::fill(block + task.rows, block + kBlockColumns, 0);
      down.write_blocks(wave_.down.tile(task.tile), t, task.block, 1, block);
    }
    multiplier_.check(interrupt);
  }

 private:
  struct Task {
    const ExpertTile& tile;
    int64_t block;  // of the hidden values
    int64_t rows = 0;
    Strip strip{};
    int up_column = 0;  // in the strip's sums, which start with the gate's
  };

  Task task_of(int64_t number) const {
    const int64_t strips = wave_.schedule.gate_strips();
    const int64_t hidden = wave_.args.down.columns;
    const weights::Matrices& matrices = wave_.gate_up.product.matrices();
    Task task{wave_.schedule.tiles()[number / strips], number % strips};
    const int64_t first = task.block * kBlockColumns;
    task.rows = std::min<int64_t>(kBlockColumns, hidden - first);
    add_rows(task.strip, matrices, task.tile.expert, first, task.rows);
    task.up_column = add_rows(task.strip, matrices, task.tile.expert, hidden + first, task.rows);
    make_even(task.strip);
    return task;
  }

  const MoeWave& wave_;
  weights::Multiplier multiplier_;
  float* hidden_;
};

class DownWorker {
 public:
  DownWorker(const MoeWave& wave, Arena& arena)
      : wave_(wave),
        multiplier_(wave.down.product, wave.schedule.most_tile_tokens(), arena),
        totals_(arena.take<float>(wave.schedule.range_tokens() * kStripRows)) {}

  void run(int64_t number, bool is_last, const InterruptCheck& interrupt) {
    const MoeSchedule& schedule = wave_.schedule;
    const int64_t first_token = number / schedule.down_strips() * schedule.range_tokens();
    const int64_t tokens = std::min(schedule.range_tokens(), wave_.tokens - first_token);
    std::fill_n(totals_, tokens * kStripRows, 0);
    const auto tiles = schedule.tiles();
    for (size_t i = 0; i < tiles.size(); ++i) {
      const int first = schedule.first_from(tiles[i], first_token);
      const int count = schedule.first_from(tiles[i], first_token + tokens) - first;
      if (count == 0) continue;
      const bool is_last_expert = tiles[i].expert == tiles.back().expert;
      const Strip next = !is_last_expert ? strip_of(number, tiles[i + 1]) : is_last ? Strip{} : strip_of(number + 1, tiles[0]);
      add(multiplier_.multiply(strip_of(number, tiles[i]), next, wave_.down.tile(tiles[i]), first, count),
          tiles[i].first_pair + first, count, first_token);
      multiplier_.check(interrupt);
    }
    const Tensor& out = wave_.args.out;
    RowWalk<1> walk({&out}, wave_.first_token + first_token);
    for (int64_t t = 0; t < tokens; ++t, walk.advance(1)) {
      wave_.down.product.kernels().store(totals_ + t * kStripRows, nullptr, rows_of(number), out.dtype,
                                         walk.row(0) + first_row_of(number) * size_of(out.dtype));
    }
  }

 private:
  int64_t first_row_of(int64_t task) const { return task % wave_.schedule.down_strips() * wave_.schedule.down_rows(); }
  int64_t rows_of(int64_t task) const {
    return std::min<int64_t>(wave_.schedule.down_rows(), wave_.args.down.rows - first_row_of(task));
  }

  Strip strip_of(int64_t task, const ExpertTile& tile) const {
    Strip strip;
    add_rows(strip, wave_.down.product.matrices(), tile.expert, first_row_of(task), rows_of(task));
    make_even(strip);
    return strip;
  }

  void add(const float* __restrict sums, int64_t first_pair, int count, int64_t first_token) const {
    const auto top_k = static_cast<int32_t>(top_k_of(wave_.args));
    for (int t = 0; t < count; ++t, sums += kSumsPitch) {
      const int32_t source = wave_.schedule.source_of(first_pair + t);
      const float weight = wave_.expert_weights[source];
      float* const total = totals_ + (source / top_k - first_token) * kStripRows;
      for (int row = 0; row < kStripRows; ++row) total[row] += weight * sums[row];
    }
  }

  const MoeWave& wave_;
  weights::Multiplier multiplier_;
  float* totals_;  // [a range's tokens][kStripRows]
};

template <class Worker>
void run_tasks(MoeWave& wave, const Arena& arena, const Context& context, int workers) {
  const InterruptCheck interrupt;
  cpu::parallel_with<Worker>(wave, arena, context, workers, workers, [&](Worker& worker, int64_t number, int64_t /*end*/) {
    wave.shares.work(static_cast<int>(number), [&](int64_t task, bool is_last) { worker.run(task, is_last, interrupt); });
  });
}

}  // namespace

size_t cpu_workspace(const MoeArgs& args, const Context& context) {
  const auto bytes_from = [&](int64_t first_token) {
    Arena arena;
    const MoeWave wave(args, cpu::active_level(), first_token, context.threads, arena);
    return arena.size() + wave.schedule.workers() * std::max(cpu::bytes_of<GateWorker>(wave), cpu::bytes_of<DownWorker>(wave));
  };
  // A last wave that is shorter may be cut differently.
  const int64_t last = weights::tokens_of(args.x) / weights::kWaveTokens * weights::kWaveTokens;
  return last == 0 ? bytes_from(0) : std::max(bytes_from(0), bytes_from(last));
}

void run_on_cpu(const MoeArgs& args, const Context& context) {
  if (args.out.elements() == 0) return;
  const cpu::Level& level = cpu::active_level();
  for (int64_t first = 0; first < weights::tokens_of(args.x); first += weights::kWaveTokens) {
    Arena arena(context.workspace);
    MoeWave wave(args, level, first, context.threads, arena);
    const MoeSchedule& schedule = wave.schedule;
    group_tokens(wave, context);

    wave.shares.deal(schedule.workers(), [&](int worker) { return schedule.gate_share_start(worker); });
    run_tasks<GateWorker>(wave, arena, context, schedule.workers());

    const int workers = workers_with(1, schedule.down_tasks(), schedule.workers());
    wave.shares.deal(workers, [&](int worker) { return cpu::even_share_start(schedule.down_tasks(), workers, worker); });
    run_tasks<DownWorker>(wave, arena, context, workers);
  }
}

}  // namespace latentops::ops::moe
