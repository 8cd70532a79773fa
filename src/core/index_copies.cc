#include "core/index_copies.h"

#include <cstring>
#include <utility>

#include "core/arguments.h"
#include "core/walk.h"

namespace latentops {
namespace {

bool is_copied(const Argument& argument, const void* args) {
  if (argument.role != Role::input) return false;
  const auto& tensor = field_of<Tensor>(args, argument);
  return (tensor.dtype == DType::int32 || tensor.dtype == DType::int64) &&
         !argument.is_bounded_by_kernel && tensor.elements() > 0;
}

// An axis that is broadcast is copied once, and stays broadcast.
int64_t bytes_of_copy(const Tensor& index) {
  int64_t bytes = size_of(index.dtype);
  for (int axis = 0; axis < index.rank(); ++axis)
    bytes *= index.strides[axis] == 0 ? 1 : index.shape[axis];
  return bytes;
}

void replace_by_copy(Tensor& index, Arena& arena) {
  const int64_t bytes = bytes_of_copy(index);
  std::byte* next = arena.take(bytes);
  if (is_dense(index)) {
    index.data = std::memcpy(next, index.data, bytes);
    return;
  }
  Tensor distinct = index;
  index.data = next;
  int64_t stride = 1;
  for (int axis = index.rank() - 1; axis >= 0; --axis) {
    if (index.strides[axis] == 0) {
      distinct.shape[axis] = 1;
    } else {
      index.strides[axis] = std::exchange(stride, stride * index.shape[axis]);
    }
  }
  for_each_index(distinct, [&](auto value) {
    std::memcpy(next, &value, sizeof value);
    next += sizeof value;
  });
}

}  // namespace

size_t index_copies_bytes(const Operator& op, const void* args) {
  if (!op.check_indices) return 0;
  Arena arena;
  for (const Argument& argument : op.arguments) {
    if (is_copied(argument, args)) arena.take(bytes_of_copy(field_of<Tensor>(args, argument)));
  }
  return arena.size() > Arena().size() ? arena.size() : 0;
}

void copy_indices(Call& call, Arena arena) {
  for (const Argument& argument : call.op().arguments) {
    if (is_copied(argument, call.args())) replace_by_copy(call.field<Tensor>(argument), arena);
  }
}

}  // namespace latentops
