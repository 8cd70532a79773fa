// A kernel launches on context.stream, and does not wait. The tensors' device is the current one.
#include <latentops/loops.cuh>

#include "scaled_tanh.h"

namespace scaled_tanh_op {

using latentops::cuda::map_elements;

void forward_on_cuda(const Args& args, const latentops::Context& context) {
  with_type_of(args.x, [&]<class T>(T) {
    map_elements<T>(context.stream, Value<T>{static_cast<T>(args.alpha)}, args.y, args.x);
  });
}

void backward_on_cuda(const Args& args, const Args& grad, const latentops::Context& context) {
  with_type_of(args.y, [&]<class T>(T) {
    map_elements<T>(context.stream, Gradient<T>{static_cast<T>(args.alpha)}, grad.x, args.y,
                    grad.y);
  });
}

}  // namespace scaled_tanh_op
