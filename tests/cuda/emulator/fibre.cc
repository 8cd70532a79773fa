#include "fibre.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <new>

#include "asan.h"

namespace emulator {
namespace {

constexpr size_t kGuardBytes = size_t{64} << 10;  // a whole page on any CPU
constexpr size_t kStackBytes = size_t{256} << 10;

Fibre* entering = nullptr;

// The C library's own. ASan's would forget the red zones around the stack's arrays, and
// swapcontext would do that too, with two system calls.
const auto jump = reinterpret_cast<void (*)(std::jmp_buf, int)>(
    dlsym(dlopen("libc.so.6", RTLD_LAZY), "_longjmp"));

}  // namespace

Fibre::Fibre()
    : memory_(static_cast<std::byte*>(mmap(nullptr, kGuardBytes + kStackBytes, PROT_NONE,
                                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
  if (memory_ == MAP_FAILED) throw std::bad_alloc();
  std::byte* const stack = memory_ + kGuardBytes;
  if (mprotect(stack, kStackBytes, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  inside_.stack = stack;
  inside_.stack_size = kStackBytes;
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

void Fibre::switch_sides(Side& from, Side& to) {
  void* fake_stack = nullptr;
  from.has_run = true;
  if (_setjmp(from.registers) == 0) {
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_size);
    if (to.has_run) jump(to.registers, 1);
    ucontext_t start{};
    getcontext(&start);
    start.uc_stack.ss_sp = const_cast<void*>(to.stack);
    start.uc_stack.ss_size = to.stack_size;
    makecontext(&start, enter, 0);
    setcontext(&start);
  }
  __sanitizer_finish_switch_fiber(fake_stack, &to.stack, &to.stack_size);
}

}  // namespace emulator
