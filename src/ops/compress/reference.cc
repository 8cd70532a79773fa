#include <algorithm>
#include <cmath>

#include "cache/reference.h"
#include "ops/compress/op.h"

namespace latentops::ops::compress {
namespace {

// A token's values and then its gates.
Row row_of_call(const Args& args, int64_t token) {
  Row row = read_row(args.values, token);
  std::ranges::copy(read_row(args.gates, token), std::back_inserter(row));
  return row;
}

Row entry_ending_at(const Args& args, const Run& run, int64_t last) {
  const int64_t width = args.values.shape[1];
  const KeyRange pooled = pooled_with(args, last);
  std::vector<Row> values(entry_width(args));  // each channel's terms
  std::vector<Row> gates(values.size());
  for (int64_t position = pooled.begin; position < pooled.end; ++position) {
    const Row row = position < run.positions.begin
                        ? read_slot(state_of(args), kept_slot(args, run.sequence, position))
                        : row_of_call(args, run.first_token + position - run.positions.begin);
    const Row bias = read_row(args.bias, position % ratio_of(args));
    const int64_t first = last - position < ratio_of(args) ? width - entry_width(args) : 0;
    for (int64_t d = 0; d < entry_width(args); ++d) {
      values[d].push_back(row[first + d]);
      gates[d].push_back(row[width + first + d] + bias[first + d]);
    }
  }
  Row entry(values.size());
  for (size_t d = 0; d < entry.size(); ++d) {
    const double largest = std::ranges::max(gates[d]);
    double sum = 0;
    for (const double gate : gates[d]) sum += std::exp(gate - largest);
    for (size_t t = 0; t < gates[d].size(); ++t)
      entry[d] += std::exp(gates[d][t] - largest) / sum * values[d][t];
  }
  return entry;
}

}  // namespace

void reference(const Args& args) {
  const auto for_each_token = [&](auto visit) {
    for_each_run(sequences_of(args), [&](const Run& run) {
      for (int64_t i = 0; i < run.positions.size(); ++i)
        visit(run, run.first_token + i, run.positions.begin + i);
    });
  };
  for_each_token([&](const Run& run, int64_t token, int64_t position) {
    const bool is_last = (position + 1) % ratio_of(args) == 0;
    write_row(args.out, token,
              is_last ? entry_ending_at(args, run, position) : Row(entry_width(args)));
  });
  for_each_token([&](const Run& run, int64_t token, int64_t position) {
    write_slot(state_of(args), kept_slot(args, run.sequence, position), row_of_call(args, token));
  });
}

}  // namespace latentops::ops::compress
