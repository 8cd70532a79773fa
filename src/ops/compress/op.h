#pragma once

#include <cstdint>

#include "attention/sequences.h"
#include "latentops/ops.h"
#include "latentops/schema.h"

namespace latentops::ops::compress {

using Args = CompressArgs;

Declaration declare();

inline int64_t ratio_of(const Args& args) { return args.bias.shape[0]; }
// It bears arguments that have not been checked.
inline int64_t entry_width(const Args& args) {
  return args.values.rank() == 0 ? 0 : args.values.shape[-1] / (args.overlap ? 2 : 1);
}

// The positions whose tokens are pooled into the entry of the group that has this one.
inline KeyRange pooled_with(const Args& args, int64_t position) {
  const int64_t ratio = ratio_of(args);
  const int64_t start = position / ratio * ratio;
  return {args.overlap && start > 0 ? start - ratio : start, start + ratio};
}

// A sequence's share of a call.
struct Run {
  int64_t sequence;
  int64_t first_token;  // of the call
  KeyRange positions;   // of its tokens
};

Sequences sequences_of(const Args& args);

template <class Visit>
void for_each_run(const Sequences& sequences, Visit visit) {
  for (int64_t b = 0, token = 0; token < sequences.tokens; ++b) {
    const int64_t length = sequences.length_of(b);
    const Run run{b, token, {length - sequences.queries_of(b), length}};
    if (run.positions.size() > 0) visit(run);
    token += run.positions.size();
  }
}

// The state, with a row for each slot.
inline RowSource state_of(const Args& args) { return RowSource::of(with_axis(args.state, 2)); }

// Where a token of this call is kept; negative for nowhere.
inline int64_t kept_slot(const Args& args, int64_t sequence, int64_t position) {
  const int64_t page_size = args.state.shape[1];
  const int64_t page = index_at(args.block_table, sequence, position / page_size);
  return page < 0 ? -1 : page * page_size + position % page_size;
}

void reference(const Args& args);
size_t cpu_workspace(const Args& args, const Context& context);
void run_on_cpu(const Args& args, const Context& context);

}  // namespace latentops::ops::compress
