// x is first put into tiles, in the form that the kernel reads. Then each task multiplies one tile
// by one strip of rows.
#include <array>

#include "cpu/parallel.h"
#include "cpu/shares.h"
#include "ops/linear/op.h"
#include "ops/linear/schedule.h"
#include "rows/cpu/float_rows.h"
#include "weights/cpu/multiplier.h"

namespace latentops::ops::linear {
namespace {

using weights::Strip;
using weights::TokenTile;

// Tokens [first_token, first_token + tokens) of a call.
struct Wave {
  Wave(const Heads& given, const weights::Product& way, int64_t first, int threads, Arena& arena)
      : heads(given),
        product(way),
        first_token(first),
        tokens(std::min(heads.tokens() - first, weights::kWaveTokens)),
        schedule(heads.count(), tokens, heads.rows, product.matrices().bytes(heads.rows), product.most_tile_tokens(), threads),
        tiles(product.take_tiles(arena, heads.count() * tokens)),
        shares(schedule.workers, arena) {}

  TokenTile tile(int64_t head, int64_t number) const {
    const int64_t first = number * schedule.tile_tokens;
    return {tiles + (head * tokens + first) * product.token_bytes(),
            static_cast<int>(std::min<int64_t>(schedule.tile_tokens, tokens - first)), heads.tokens()};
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
      for (const int size = wave.schedule.tile_tokens; token < wave.tokens && begin < end; ++token, ++begin, walk.advance(1))
        wave.product.write_token(wave.tile(head, token / size), static_cast<int>(token % size), x, walk.row(0));
    }
  });
}

class LinearWorker {
 public:
  LinearWorker(const Wave& wave, Arena& arena)
      : wave_(wave), multiplier_(wave.product, wave.schedule.tile_tokens, arena) {}

  void run(int64_t number, bool is_last, const InterruptCheck& interrupt) {
    const Task task = task_of(number);
    const TokenTile tile = wave_.tile(task.head, task.tile);
    const Strip next = is_last ? Strip{} : task_of(number + 1).strip;
    write(task, multiplier_.multiply(task.strip, next, tile, 0, tile.size) + task.column, tile.size);
    multiplier_.check(interrupt);
  }

 private:
  struct Task {
    int64_t head;
    int64_t tile;
    int64_t first_row;  // of the result
    int64_t rows;
    Strip strip{};
    int column = 0;  // of that row, in the strip's sums
  };

  Task task_of(int64_t number) const {
    const LinearSchedule& schedule = wave_.schedule;
    const Heads& heads = wave_.heads;
    const int64_t first_row = number % schedule.strips * schedule.rows_in_strip;
    Task task{number / schedule.strips / schedule.tiles, number / schedule.strips % schedule.tiles, first_row,
              std::min<int64_t>(schedule.rows_in_strip, heads.rows - first_row)};
    task.column = add_rows(task.strip, wave_.product.matrices(), heads.matrix_of(task.head),
                           heads.first_row_of(task.head) + first_row, task.rows);
    make_even(task.strip);
    return task;
  }

  void write(const Task& task, const float* sums, int tokens) const {
    const Heads& heads = wave_.heads;
    std::array<float, weights::kStripRows> bias;
    if (const Tensor* const given = heads.bias) {
      cpu::read_floats(*given, static_cast<const std::byte*>(given->data) + task.first_row * byte_stride(*given, -1),
                       task.rows, bias.data());
    }
    const Tensor out = heads.head_of(heads.out, task.head);
    RowWalk<1> walk({&out}, wave_.first_token + task.tile * wave_.schedule.tile_tokens);
    for (int t = 0; t < tokens; ++t, walk.advance(1)) {
      wave_.product.kernels().store(sums + t * weights::kSumsPitch, heads.bias != nullptr ? bias.data() : nullptr, task.rows,
                                    out.dtype, walk.row(0) + task.first_row * size_of(out.dtype));
    }
  }

  const Wave& wave_;
  weights::Multiplier multiplier_;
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
    return arena.size() + wave.schedule.workers * cpu::bytes_of<LinearWorker>(wave);
  };
  // A last wave that is shorter may be cut differently.
  const int64_t last = heads.tokens() / weights::kWaveTokens * weights::kWaveTokens;
  return last == 0 ? bytes_from(0) : std::max(bytes_from(0), bytes_from(last));
}

void run_on_cpu(const Heads& heads, const Context& context) {
  if (heads.out.elements() == 0) return;
  const weights::Product product = product_of(heads);
  const InterruptCheck interrupt;
  for (int64_t first = 0; first < heads.tokens(); first += weights::kWaveTokens) {
    Arena arena(context.workspace);
    Wave wave(heads, product, first, context.threads, arena);
    fill_tiles(wave, context);
    const int workers = wave.schedule.workers;
    wave.shares.deal(workers, [&](int worker) { return cpu::even_share_start(wave.schedule.tasks(), workers, worker); });
    cpu::parallel_with<LinearWorker>(wave, arena, context, workers, workers, [&](LinearWorker& worker, int64_t number, int64_t /*end*/) {
      wave.shares.work(static_cast<int>(number), [&](int64_t task, bool is_last) { worker.run(task, is_last, interrupt); });
    });
  }
}

}  // namespace latentops::ops::linear
