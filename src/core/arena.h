#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace latentops {

// Cuts a workspace into pieces that start on cache lines. An arena with no memory only counts, so
// the code that lays a workspace out is also the code that says how large it must be.
class Arena {
 public:
  static constexpr size_t kAlignment = 64;

  Arena() = default;
  explicit Arena(std::span<std::byte> memory)
      : base_(memory.data() + (-reinterpret_cast<uintptr_t>(memory.data()) % kAlignment)) {}

  template <class T = std::byte>
  T* take(int64_t count) {
    std::byte* piece = base_ == nullptr ? nullptr : base_ + used_;
    used_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    return reinterpret_cast<T*>(piece);
  }

  void skip(size_t bytes) { take(static_cast<int64_t>(bytes)); }

  // Enough for all that was taken, at any alignment.
  size_t size() const { return used_ + kAlignment; }

 private:
  std::byte* base_ = nullptr;
  size_t used_ = 0;
};

}  // namespace latentops
