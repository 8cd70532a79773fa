#include "graph/workspace.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "core/arena.h"
#include "core/out_of_memory.h"
#include "core/overlap.h"
#include "latentops/graph_program.h"

namespace latentops::graph {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

// A union's member is never destroyed, as another thread may still be in a call at exit.
union Kept {
  constexpr Kept() : spares() {}
  ~Kept() {}  // NOLINT(modernize-use-equals-default): the default one would be deleted

  Spares<Workspace::Memory> spares;
};

constinit Kept kept;
constinit std::atomic<uint64_t> frees = 0;  // calls of free_kept

}  // namespace

std::shared_ptr<std::byte> allocate_for(std::string_view owner, std::string_view what,
                                        size_t bytes) {
  const size_t alignment = bytes >= kHugePage ? kHugePage : Arena::kAlignment;
  const size_t size = std::max((bytes + alignment - 1) / alignment, size_t{1}) * alignment;
  void* memory = bytes > kMaxSpan ? nullptr : std::aligned_alloc(alignment, size);
  if (memory == nullptr) throw OutOfMemory(owner, what, bytes);
  if (alignment == kHugePage) madvise(memory, size, MADV_HUGEPAGE);  // Only a hint.
  return {static_cast<std::byte*>(memory), [](std::byte* held) { std::free(held); }};
}

std::shared_ptr<std::byte> allocate_pages(size_t bytes) {
  return allocate_for("graph", "intermediate values", bytes);
}

Workspace::Workspace() : memory_(kept.spares.borrow()) {}

// The memory is given back before the count is read, so that a free_kept in another thread either
// finds it idle or is noticed here.
Workspace::~Workspace() {
  const bool has_memory = memory_->size > 0;
  const uint64_t frees_before = memory_->frees_before;
  memory_.reset();
  if (has_memory && frees != frees_before) kept.spares.reset_idle();
}

std::span<std::byte> Workspace::of_size(size_t bytes, std::string_view op) {
  if (bytes > memory_->size) {
    *memory_ = {};  // first, so that the old and the new are never held together
    *memory_ = {allocate_for(op, "workspace", bytes), bytes, frees};
  }
  return {memory_->data.get(), memory_->size};
}

void Workspace::free_kept() {
  ++frees;
  kept.spares.reset_idle();
}

}  // namespace latentops::graph
