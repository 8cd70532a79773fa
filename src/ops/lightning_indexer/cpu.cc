#include <cstring>

#include "attention/cpu/scorer.h"
#include "attention/cpu/workers.h"
#include "latentops/numbers.h"
#include "ops/lightning_indexer/best_keys.h"
#include "ops/lightning_indexer/head_sum.h"
#include "ops/lightning_indexer/op.h"

namespace latentops::ops::lightning_indexer {
namespace {

using namespace cpu;

// A task is one token, with all its heads. Construction only lays out the workspace.
struct Plan {
  Plan(const Args& given, const Context& context, Arena& arena)
      : args(given),
        scoring(scoring_of(given)),
        heads(static_cast<int>(scoring.heads)),
        block_keys(static_cast<int>(context.tiles[0])),
        kept(std::min(given.top_k, scoring.sequences.max_length)),
        weights(RowSource::of(with_axis(given.weights, 1))),
        footprint({scoring.keys.data()}),
        schedule(scoring, heads, heads, scoring.depth(), BestKeys::bytes_for(kept), context.threads,
                 arena) {}

  // Only where that rounds nothing: fp8 keys are scaled after the product.
  bool may_round_to_bf16() const {
    const DType keys = args.key_cache.dtype;
    return args.q.dtype == DType::bf16 && (keys == DType::bf16 || keys == DType::uint8);
  }

  // There is only one key head.
  static int few_rows() { return 0; }

  const Args& args;
  const Level& level = active_level();
  Scoring scoring;
  int heads;
  int block_keys;
  int64_t kept;
  RowSource weights;
  Footprint footprint;
  Schedule schedule;
};

// A state is a BestKeys.
class Worker {
 public:
  Worker(const Plan& plan, Arena& arena)
      : plan_(plan),
        scorer_(plan.scoring, plan.heads, plan.block_keys, arena),
        weight_decoder_(plan.weights, 1, arena),
        weights_(arena.take<float>(decoded_pitch(plan.heads))),
        spare_state_(arena.take(static_cast<int64_t>(BestKeys::bytes_for(plan.kept)))) {}

  void list_ahead(const Task& task, const KeyBlock& next, PrefetchList& ahead) const {
    plan_.footprint.list(next, task.key_head, 1, ahead);
  }
  std::byte* spare_state() const { return spare_state_; }

  int block_keys() const { return plan_.block_keys; }

  const gemm::Kernel& start(const Task& task) {
    if (kernel_ == nullptr) prepare();
    scorer_.pack_queries(task);
    weight_decoder_.point(0, plan_.weights.layout.row(0, token_of(task), 0));
    weight_decoder_.decode(1, weights_, 0);
    return *kernel_;
  }

  void clear(const Task& /*task*/, std::byte* state) const { BestKeys::make(state, plan_.kept); }

  void add(const Task& task, const KeyBlock& block, std::byte* state, PrefetchList& ahead) {
    OperandRows& keys = scorer_.keys(0);
    keys.load(block, 0, keys.best_access(plan_.heads <= kernel_->max_n));
    for (int r = 0; plan_.scoring.keys[0].groups && r < block.count; ++r)
      std::memcpy(&scales_[r], keys.decoder().scales(r), sizeof(float));
    std::array<float, kMaxBlockKeys> totals{};
    scorer_.for_each_panel(task, [&](const PanelRows& panel) {
      scorer_.gemm_qk(panel, {0, panel.count}, block.count, ahead);
      head_sum_->add(scorer_.scores(panel), panel.count, block.count, scales_.data(),
                     weights_ + panel.first, totals.data());
    });
    static_assert(kMaxBlockKeys <= BestKeys::kMaxOffer);
    BestKeys::at(state).offer(std::span(totals).first(block.count), block.first);
  }

  static void fold(const Task& /*task*/, std::byte* total, std::byte* state) {
    BestKeys::at(total).offer(BestKeys::at(state));
  }

  void finish(const Task& task, std::byte* total) const {
    const Args& args = plan_.args;
    int32_t* const out =
        static_cast<int32_t*>(args.out.data) + token_of(task) * args.out.strides[0];
    const Scoring& scoring = plan_.scoring;
    int64_t count = 0;
    for (const BestKeys::Rank rank : BestKeys::at(total).sorted()) {
      const int64_t position = BestKeys::position_of(rank);
      out[count++] = static_cast<int32_t>(
          args.return_slots
              ? scoring.sequences.slot_of(task.sequence, position, scoring.keys[0].layout)
              : position);
    }
    std::fill(out + count, out + args.top_k, -1);
  }

 private:
  void prepare() {
    const Isa isa = plan_.level.isa;
    kernel_ = &gemm::choose(plan_.level,
                            {plan_.heads, plan_.scoring.keys[0].type, plan_.may_round_to_bf16()});
    head_sum_ = &kernels_for<HeadSumKernels>(isa);
    scorer_.prepare(*kernel_, isa, false);
    weight_decoder_.prepare(DType::fp32, isa);
    scales_.fill(1);
  }

  int64_t token_of(const Task& task) const {
    return task.first_query + task.first_row / plan_.heads;
  }

  const Plan& plan_;
  const gemm::Kernel* kernel_ = nullptr;
  const HeadSumKernels* head_sum_ = nullptr;
  Scorer scorer_;
  RowDecoder weight_decoder_;
  float* weights_;
  std::byte* spare_state_;
  std::array<float, kMaxBlockKeys> scales_{};
};

}  // namespace

size_t cpu_workspace(const Args& args, const Context& context) {
  Arena arena;
  const Plan plan(args, context, arena);
  return arena.size() + workers_bytes<Worker>(plan);
}

void run_on_cpu(const Args& args, const Context& context) {
  if (args.q.shape[0] == 0) return;
  Arena arena(context.workspace);
  Plan plan(args, context, arena);
  run_workers<Worker>(plan, arena, context);
}

}  // namespace latentops::ops::lightning_indexer
