// Objects that calls borrow, one each, and leave for later calls.
#pragma once

#include <atomic>
#include <memory>
#include <utility>

namespace latentops::graph {

// It grows to the most calls that were in progress at once. No thread ever waits for another, so a
// child of fork() can use it: what other threads had borrowed merely stays borrowed there.
template <class T>
class Spares {
  struct Slot {
    T item{};
    std::atomic<bool> is_lent = true;
    Slot* next = nullptr;
  };

  struct GiveBack {
    void operator()(T* /*item*/) const { slot->is_lent = false; }
    Slot* slot;
  };

 public:
  using Loan = std::unique_ptr<T, GiveBack>;

  constexpr Spares() = default;
  Spares(const Spares&) = delete;
  Spares& operator=(const Spares&) = delete;
  ~Spares() {
    for (Slot* slot = first_; slot != nullptr;) delete std::exchange(slot, slot->next);
  }

  // An item as its last borrower left it, or a new T{}.
  Loan borrow() {
    for (Slot* slot = first_; slot != nullptr; slot = slot->next) {
      if (!slot->is_lent.exchange(true)) return Loan(&slot->item, {slot});
    }
    auto* const slot = new Slot;
    slot->next = first_;
    while (!first_.compare_exchange_weak(slot->next, slot)) {
    }
    return Loan(&slot->item, {slot});
  }

  // Makes each item that is not lent a new T{}.
  void reset_idle() {
    for (Slot* slot = first_; slot != nullptr; slot = slot->next) {
      if (slot->is_lent.exchange(true)) continue;
      slot->item = T{};
      slot->is_lent = false;
    }
  }

 private:
  std::atomic<Slot*> first_ = nullptr;  // Slots are only ever added, at the front.
};

}  // namespace latentops::graph
