#pragma once

#include <csetjmp>
#include <cstddef>
#include <functional>

namespace emulator {

// A stack of its own, which runs a function a piece at a time on the caller's thread.
class Fibre {
 public:
  Fibre();
  ~Fibre();
  Fibre(const Fibre&) = delete;
  Fibre& operator=(const Fibre&) = delete;

  // The last body must have returned.
  void start(const std::function<void()>& body) { body_ = &body; }
  bool is_done() const { return body_ == nullptr; }

  // Runs until the body returns or calls suspend().
  void resume();
  void suspend();

 private:
  struct Side {
    std::jmp_buf registers{};
    bool has_run = false;
    const void* stack = nullptr;
    size_t stack_size = 0;
  };

  static void enter();
  static void switch_sides(Side& from, Side& to);

  const std::function<void()>* body_ = nullptr;
  std::byte* memory_;
  Side inside_;
  Side outside_;
};

}  // namespace emulator
