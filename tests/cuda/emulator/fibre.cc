#include "fibre.h"

#include <sys/mman.h>

#include <new>

// ASan's interface, whose header clang-tidy's package lacks.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" void __sanitizer_start_switch_fiber(void** fake_stack, const void* stack, size_t size);
extern "C" void __sanitizer_finish_switch_fiber(void* fake_stack, const void** stack, size_t* size);
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace emulator {
namespace {

constexpr size_t kGuardBytes = size_t{64} << 10;  // a whole page on any CPU
constexpr size_t kStackBytes = size_t{256} << 10;

thread_local Fibre* entering = nullptr;

}  // namespace

Fibre::Fibre()
    : memory_(static_cast<std::byte*>(mmap(nullptr, kGuardBytes + kStackBytes, PROT_NONE,
                                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
  if (memory_ == MAP_FAILED) throw std::bad_alloc();
  std::byte* const stack = memory_ + kGuardBytes;
  if (mprotect(stack, kStackBytes, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  inside_.stack = stack;
  inside_.stack_size = kStackBytes;
  getcontext(&inside_.context);
  inside_.context.uc_stack.ss_sp = stack;
  inside_.context.uc_stack.ss_size = kStackBytes;
  makecontext(&inside_.context, enter, 0);
}

Fibre::~Fibre() { munmap(memory_, kGuardBytes + kStackBytes); }

void Fibre::resume() {
  entering = this;
  switch_sides(outside_, inside_);
}

void Fibre::suspend() { switch_sides(inside_, outside_); }

void Fibre::enter() {
  Fibre& self = *entering;
  __sanitizer_finish_switch_fiber(nullptr, &self.outside_.stack, &self.outside_.stack_size);
  while (true) {
    (*self.body_)();
    self.body_ = nullptr;
    self.suspend();
  }
}

// Not swapcontext, at which ASan forgets the red zones around the stack's arrays.
void Fibre::switch_sides(Side& from, Side& to) {
  void* fake_stack = nullptr;
  volatile bool is_back = false;
  getcontext(&from.context);
  if (!is_back) {
    is_back = true;
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_size);
    setcontext(&to.context);
  }
  __sanitizer_finish_switch_fiber(fake_stack, &to.stack, &to.stack_size);
}

}  // namespace emulator
