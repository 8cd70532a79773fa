// What the reference kernels of attention and of the indexer share.
#pragma once

#include <cstdint>
#include <functional>

#include "attention/attention.h"

namespace latentops {

struct Query {
  int64_t sequence;
  int64_t number;  // within its sequence
  int64_t token;   // within the call
  KeyRange visible;
};

void for_each_query(const Sequences& sequences, const std::function<void(const Query&)>& visit);

double reference_score(const Scoring& scoring, int64_t token, int64_t head, int64_t slot,
                       int cache = 0);

}  // namespace latentops
