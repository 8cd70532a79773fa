// Loops over strided tensors and over threads, for CPU kernels.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <string>
#include <type_traits>
#include <utility>

#include "latentops/error.h"
#include "latentops/numbers.h"
#include "latentops/runtime.h"
#include "latentops/tensor.h"

namespace latentops {

// In bytes, for an axis counted from the end (-1 is the last). 0 where the tensor broadcasts.
inline int64_t byte_stride(const Tensor& tensor, int axis) {
  if (axis < -tensor.rank() || tensor.shape[axis] == 1) return 0;
  return tensor.strides[axis] * size_of(tensor.dtype);
}

// A loop knows its tensors only by position. The first is number 0.
[[noreturn, gnu::cold, gnu::noinline]] inline void refuse_in_loop(ErrorKind kind, size_t tensor,
                                                                  std::string_view expected,
                                                                  std::string_view got) {
  refuse(kind, "tensor " + std::to_string(tensor) + " of a loop", expected, got);
}

// As in NumPy, on the axes from `innermost` outwards. Further axes of size 1 do no harm.
inline bool broadcasts_to(const Dims& own, const Dims& shape, int innermost = -1) {
  for (int axis = innermost; axis >= -own.rank(); --axis) {
    if (own[axis] != 1 && (axis < -shape.rank() || own[axis] != shape[axis])) return false;
  }
  return true;
}

// Throws unless all broadcast to the shape of the first.
template <size_t kCount>
void check_loop_shapes(const std::array<const Tensor*, kCount>& tensors, int innermost = -1) {
  const Dims& shape = tensors[0]->shape;
  for (size_t t = 1; t < kCount; ++t) {
    if (!broadcasts_to(tensors[t]->shape, shape, innermost))
      refuse_in_loop(ErrorKind::value, t, "a shape that broadcasts to " + to_text(shape),
                     to_text(tensors[t]->shape));
  }
}

// The type of the tensors that a loop may read as T, or none if any type of T's size will do, as
// when integers stand for a float's bits.
template <class T>
constexpr DType type_read_as() {
  if (std::is_same_v<T, double>) return DType::fp64;
  if (std::is_same_v<T, float>) return DType::fp32;
  if (std::is_same_v<T, Fp16>) return DType::fp16;
  if (std::is_same_v<T, Bf16>) return DType::bf16;
  if (std::is_same_v<T, Fp8E4M3>) return DType::fp8_e4m3fn;
  return std::is_same_v<T, Fp8E5M2> ? DType::fp8_e5m2 : DType::none;
}

// Throws unless all are present, and have one type, which can be read as T.
template <class T, size_t kCount>
void check_loop_types(const std::array<const Tensor*, kCount>& tensors) {
  const DType type = type_read_as<T>() != DType::none ? type_read_as<T>() : tensors[0]->dtype;
  if (type == DType::none || size_of(type) != int64_t{sizeof(T)})
    refuse_in_loop(ErrorKind::type, 0, "a type of " + std::to_string(sizeof(T)) + " bytes",
                   name_of(type));
  for (size_t t = 0; t < kCount; ++t) {
    if (tensors[t]->dtype != type)
      refuse_in_loop(ErrorKind::type, t, name_of(type), name_of(tensors[t]->dtype));
  }
}

// Steps through the rows of kCount tensors together. It throws Error unless they all broadcast to
// the shape of the first; only the rows' own widths are left to the caller.
// With an `innermost` axis of -1, a row is one element.
template <size_t kCount>
class RowWalk {
 public:
  RowWalk(const std::array<const Tensor*, kCount>& tensors, int64_t first_row, int innermost = -2) {
    // The first may be an output, which is absent while a workspace is being sized.
    if (*tensors[0]) check_loop_shapes(tensors, innermost);
    for (int from_end = innermost; from_end >= -tensors[0]->rank(); --from_end) {
      Axis axis{.size = tensors[0]->shape[from_end]};
      for (size_t t = 0; t < kCount; ++t) axis.strides[t] = byte_stride(*tensors[t], from_end);
      if (axis.size > 1) add(axis);
    }
    for (size_t t = 0; t < kCount; ++t) rows_[t] = static_cast<std::byte*>(tensors[t]->data);
    for (int a = 0; first_row > 0 && a < rank_; ++a) {
      move(axes_[a], first_row % axes_[a].size);
      first_row /= axes_[a].size;
    }
  }

  std::byte* row(size_t tensor) const { return rows_[tensor]; }

  // The next run() rows, this one included, lie stride() bytes apart.
  int64_t run() const { return axes_[0].size - axes_[0].position; }
  int64_t stride(size_t tensor) const { return axes_[0].strides[tensor]; }

  // By at most run() rows.
  void advance(int64_t count) {
    for (int a = 0; a < rank_; ++a, count = 1) {
      Axis& axis = axes_[a];
      if (axis.position + count < axis.size) return move(axis, count);
      move(axis, -axis.position);
    }
  }

 private:
  struct Axis {
    int64_t size = 1;
    int64_t position = 0;
    std::array<int64_t, kCount> strides{};
  };

  // An axis that continues the last one in every tensor only lengthens it.
  void add(const Axis& outer) {
    bool continues = rank_ > 0;
    for (size_t t = 0; continues && t < kCount; ++t) {
      continues = outer.strides[t] == axes_[rank_ - 1].strides[t] * axes_[rank_ - 1].size;
    }
    if (continues) {
      axes_[rank_ - 1].size *= outer.size;
    } else {
      axes_[rank_++] = outer;
    }
  }

  void move(Axis& axis, int64_t steps) {
    axis.position += steps;
    for (size_t t = 0; t < kCount; ++t) rows_[t] += steps * axis.strides[t];
  }

  std::array<std::byte*, kCount> rows_;
  std::array<Axis, kMaxRank> axes_;  // innermost first
  int rank_ = 0;
};

inline bool is_dense(const Tensor& tensor) {
  int64_t stride = 1;
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}

// Calls body(worker, begin, end) once for each worker, on the pool of a kernel's context. The
// shares are fixed, so that a thread finds in its own caches what it used in the call before. If
// bodies throw, one exception is passed on when all have ended.
template <class Body>
void parallel_for(const Context& context, int workers, int64_t items, Body body) {
  if (workers <= 1) return body(0, int64_t{0}, items);
  const auto start = [&](int64_t worker) {
    return items / workers * worker + std::min(worker, items % workers);
  };
  std::atomic_flag has_failed;
  std::exception_ptr failure;
  // Each thread has its own flush-to-zero and rounding modes. Every share takes the caller's.
  std::fenv_t callers;
  std::fegetenv(&callers);
  auto job = [&](int worker) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    try {
      body(worker, start(worker), start(worker + 1));
    } catch (...) {
      if (!has_failed.test_and_set()) failure = std::current_exception();
    }
    std::fesetenv(&own);
  };
  const auto work = [](void* erased, int worker) {
    (*static_cast<decltype(job)*>(erased))(worker);
  };
  context.parallel_for(context.pool, workers, work, &job);
  if (failure) std::rethrow_exception(failure);
}

// How many workers to use, if each is to have at least `grain` items.
inline int workers_with(int64_t grain, int64_t items, int threads) {
  return static_cast<int>(std::clamp<int64_t>(items / std::max<int64_t>(grain, 1), 1, threads));
}

// Calls body(walk, count) for runs of elements, where tensor t has its first at walk.row(t), and
// the others walk.stride(t) bytes apart. A thread takes at least `grain` elements. Before any
// call, it throws Error unless all broadcast to the shape of the first.
template <size_t kCount, class Body>
void for_each_run(const Context& context, int64_t grain,
                  const std::array<const Tensor*, kCount>& tensors, Body body) {
  check_loop_shapes(tensors);
  const int64_t items = tensors[0]->elements();
  if (items == 0) return;
  const int workers = workers_with(grain, items, context.threads);
  parallel_for(context, workers, items, [&](int /*worker*/, int64_t begin, int64_t end) {
    for (RowWalk<kCount> walk(tensors, begin, -1); begin < end;) {
      const int64_t count = std::min(walk.run(), end - begin);
      body(walk, count);
      walk.advance(count);
      begin += count;
    }
  });
}

// out = function(inputs...), element by element. Before it writes, it throws Error unless all hold
// T and the inputs broadcast to the shape of `out`.
template <class T, class Function, class... Inputs>
void map_elements(const Context& context, int64_t grain, Function function, const Tensor& out,
                  const Inputs&... inputs) {
  check_loop_types<T, 1 + sizeof...(Inputs)>({&out, &inputs...});
  const auto run = [&]<size_t... kInput>(const auto& walk, int64_t count,
                                         std::index_sequence<kInput...>) {
    const auto at = [&](size_t tensor, int64_t i) -> T& {
      return *reinterpret_cast<T*>(walk.row(tensor) + i * walk.stride(tensor));
    };
    if (walk.stride(0) == sizeof(T) && ((walk.stride(kInput + 1) == sizeof(T)) && ...)) {
      // In this form the compiler can vectorise it.
      for (int64_t i = 0; i < count; ++i) (&at(0, 0))[i] = function((&at(kInput + 1, 0))[i]...);
    } else {
      for (int64_t i = 0; i < count; ++i) at(0, i) = function(at(kInput + 1, i)...);
    }
  };
  for_each_run<1 + sizeof...(Inputs)>(context, grain, {&out, &inputs...},
                                      [&](const auto& walk, int64_t count) {
                                        run(walk, count, std::index_sequence_for<Inputs...>{});
                                      });
}

}  // namespace latentops
