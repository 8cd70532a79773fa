// The memory planner: the largest value first, each in the smallest gap that holds it.
#include "graph/memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <limits>
#include <new>

#include "core/arena.h"
#include "core/overlap.h"
#include "graph/values.h"
#include "latentops/graph_passes.h"
#include "latentops/graph_program.h"

namespace latentops::graph {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

struct Placed {
  Lifetime life;
  size_t offset;
};

// `placed` is in the order of its offsets.
size_t best_gap(const std::vector<Placed>& placed, const Lifetime& life) {
  size_t free_from = 0;
  size_t best = 0;
  size_t best_size = std::numeric_limits<size_t>::max();
  for (const Placed& other : placed) {
    if (other.life.last < life.first || life.last < other.life.first) continue;
    if (other.offset >= free_from + life.bytes && other.offset - free_from < best_size) {
      best = free_from;
      best_size = other.offset - free_from;
    }
    free_from = std::max(free_from, other.offset + other.life.bytes);
  }
  return best_size == std::numeric_limits<size_t>::max() ? free_from : best;
}

}  // namespace

std::vector<Lifetime> intermediate_values(const Graph& graph) {
  const Flow flow(graph);
  std::vector<Lifetime> lives;
  for (int at = 0; at < std::ssize(graph.nodes); ++at) {
    const Node& node = graph.nodes[at];
    if (node.stage != Stage::call || !has_dense_results(node)) continue;
    for (const Value value : node.results) {
      if (!flow.escapes(value))
        lives.push_back({value, bytes_of(graph[value].spec), at, flow.last_use(value)});
    }
  }
  return lives;
}

void reuse_memory(Graph& graph, const Options& options, Report& /*report*/) {
  std::vector<Lifetime> lives = intermediate_values(graph);
  std::erase_if(lives, [&](const Lifetime& life) {
    const int run = graph.nodes[life.first].run;
    return options.host_compiles && (run < 0 || graph.nodes[life.last].run != run);
  });
  std::ranges::stable_sort(lives, std::greater{}, &Lifetime::bytes);
  graph.is_planned = true;
  std::vector<Placed> placed;
  for (const Lifetime& life : lives) {
    const size_t offset = best_gap(placed, life);
    require(offset <= kMaxSpan, "[graph] values", "an arena of at most 2^56 bytes", "a larger one");
    placed.insert(std::ranges::upper_bound(placed, offset, {}, &Placed::offset), {life, offset});
    graph[life.value].offset = static_cast<int64_t>(offset);
    graph.arena_size = std::max(graph.arena_size, offset + life.bytes);
  }
}

std::shared_ptr<std::byte> allocate_pages(size_t bytes) {
  if (bytes > kMaxSpan) throw std::bad_alloc();
  const size_t alignment = bytes >= kHugePage ? kHugePage : Arena::kAlignment;
  const size_t size = std::max((bytes + alignment - 1) / alignment, size_t{1}) * alignment;
  void* memory = std::aligned_alloc(alignment, size);
  if (memory == nullptr) throw std::bad_alloc();
  if (alignment == kHugePage) madvise(memory, size, MADV_HUGEPAGE);  // Only a hint.
  return {static_cast<std::byte*>(memory), [](std::byte* held) { std::free(held); }};
}

}  // namespace latentops::graph
