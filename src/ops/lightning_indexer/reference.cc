#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "attention/reference.h"
#include "core/elements.h"
#include "ops/lightning_indexer/op.h"

namespace latentops::ops::lightning_indexer {

void reference(const Args& args) {
  const Scoring scoring = scoring_of(args);
  for_each_query(scoring.sequences, [&](const Query& query) {
    const auto slot_of = [&](int64_t position) {
      return scoring.sequences.slot_of(query.sequence, position, scoring.keys[0].layout);
    };
    const Row weights = read_row(args.weights, query.token);
    Row scores(query.visible.end);
    for (int64_t j = 0; j < query.visible.end; ++j) {
      for (int64_t head = 0; head < scoring.heads; ++head)
        scores[j] +=
            weights[head] * std::max(reference_score(scoring, query.token, head, slot_of(j)), 0.0);
    }
    std::vector<int64_t> order(query.visible.end);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int64_t j) {
      const bool is_nan = std::isnan(scores[j]);
      return std::tuple(is_nan, is_nan ? 0 : -scores[j], j);
    });
    int32_t* const out = static_cast<int32_t*>(args.out.data) + query.token * args.out.strides[0];
    std::fill_n(out, args.top_k, -1);
    for (int64_t i = 0; i < std::min(args.top_k, query.visible.end); ++i)
      out[i] = static_cast<int32_t>(args.return_slots ? slot_of(order[i]) : order[i]);
  });
}

}  // namespace latentops::ops::lightning_indexer
