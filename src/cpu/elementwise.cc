#include "cpu/elementwise.h"

#include <cstring>

#include "cpu/streaming.h"
#include "latentops/loops.h"
#include "latentops/numbers.h"

namespace latentops::cpu {
namespace {

constexpr int64_t kGathered = 1024;
using Buffer = std::array<float, kGathered>;

const std::byte* dense(DType type, const std::byte* from, int64_t stride, int64_t count,
                       Buffer& buffer) {
  if (stride == size_of(type)) return from;
  visit_float(type, [&]<class T>(T) {
    for (int64_t i = 0; i < count; ++i)
      std::memcpy(reinterpret_cast<T*>(buffer.data()) + i, from + i * stride, sizeof(T));
  });
  return reinterpret_cast<const std::byte*>(buffer.data());
}

}  // namespace

void map_values(const Context& context, Formula formula, const Tensor& out, const Tensor& first,
                const Tensor& second) {
  const MapValues map = kernels_for<ElementwiseKernels>().map(formula, out.dtype);
  const int64_t size = size_of(out.dtype);
  const bool streams = should_stream(out.elements() * size >= kStreamOutputFrom);
  for_each_run<3>(context, context.tiles[0], {&out, &first, &second},
                  [&](const RowWalk<3>& walk, int64_t count) {
                    // The output is dense unless its last axis has one value.
                    const bool is_dense = walk.stride(1) == size && walk.stride(2) == size;
                    const int64_t step = walk.stride(0) != size ? 1 : is_dense ? count : kGathered;
                    std::array<Buffer, 2> buffers;
                    for (int64_t done = 0; done < count; done += step) {
                      MapJob job{.to = walk.row(0) + done * walk.stride(0),
                                 .count = std::min(step, count - done)};
                      for (size_t i = 0; i < (&first == &second ? 1 : 2); ++i)
                        job.from[i] = dense(out.dtype, walk.row(i + 1) + done * walk.stride(i + 1),
                                            walk.stride(i + 1), job.count, buffers[i]);
                      job.streams = streams && job.count >= kGathered;
                      map(job);
                    }
                  });
}

}  // namespace latentops::cpu
