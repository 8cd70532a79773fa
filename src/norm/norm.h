// A norm as plain data. Every norm operator is a spelling of this one.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/activation.h"
#include "core/elements.h"
#include "cuda/queue.h"
#include "latentops/anywhere.h"
#include "latentops/schema.h"

namespace latentops {

// out = activation((x - mean) / sqrt(variance + epsilon) * weight + bias), over each set of values.
// A gradient is a Norm too: each of its tensors is the gradient of the same here.
struct Norm {
  Tensor x{};
  Tensor residual{};  // added to x first
  Tensor weight{};    // [width]; either may be absent
  Tensor bias{};
  int64_t groups = 0;  // With none, a set is a row. Otherwise it is a group of an image's columns.
  bool centres = false;  // Otherwise the mean is taken as 0.
  Activation activation = Activation::none;
  double epsilon = 0;
  Tensor out{};
  Tensor sum{};  // x + residual

  bool is_plain_rms() const { return !centres && !residual; }

  // What was normalised, for the backward pass.
  const Tensor& saved() const { return sum ? sum : x; }
};

// How a tensor that is not empty falls into sets. Set s is group s % groups of image s / groups.
struct NormSets {
  explicit NormSets(const Norm& norm)
      : width(norm.saved().shape[-1]),
        rows(row_count(norm.saved())),
        groups(norm.groups > 0 ? norm.groups : 1),
        pixels(norm.groups > 0 && rows > 0 ? rows / norm.saved().shape[0] : 1),
        images(rows / pixels),
        span(width / groups) {}

  LATENTOPS_ANYWHERE int64_t count() const { return images * groups; }
  LATENTOPS_ANYWHERE int64_t size() const { return pixels * span; }

  int64_t width;
  int64_t rows;
  int64_t groups;
  int64_t pixels;  // rows in an image
  int64_t images;
  int64_t span;  // columns in a group
};

// The definition of RMSNorm on one row, for the references of operators that fuse it.
Row reference_rms_norm(const Row& x, const Row& gamma, double epsilon);
void reference_norm(const Norm& norm);
void reference_norm_gradient(const Norm& norm, const Norm& grad);

namespace cpu {

size_t rms_norm_workspace(const Norm& norm, int threads);
void rms_norm(const Norm& norm, const Context& context);
size_t layer_norm_workspace(const Norm& norm, int threads);
void layer_norm(const Norm& norm, const Context& context);
size_t group_norm_workspace(const Norm& norm, int threads);
void group_norm(const Norm& norm, const Context& context);
size_t norm_gradient_workspace(const Norm& norm, int threads);
void norm_gradient(const Norm& norm, const Norm& grad, const Context& context);

}  // namespace cpu

namespace cuda {

void rms_norm(const Norm& norm, Queue& queue);
size_t norm_workspace(const Norm& norm);
void normalise(const Norm& norm, Queue& queue);
size_t norm_gradient_workspace(const Norm& norm);
void norm_gradient(const Norm& norm, const Norm& grad, Queue& queue);

}  // namespace cuda

// These give an operator the norm's kernels on every back end.
template <auto kAsNorm, class Args>
void add_norm_forward(Schema<Args>& schema) {
  schema.fp64_by_reference();
  schema.cost([](const Args& args) {
    const Norm norm = kAsNorm(args);
    return for_each_value(args.x, norm.is_plain_rms()                   ? 4
                                  : norm.activation == Activation::none ? 7
                                                                        : 29);
  });
  schema.reference([](const Args& args) { reference_norm(kAsNorm(args)); });
  schema.kernel(
      DeviceType::cpu,
      [](const Args& args, const Context& context) {
        const Norm norm = kAsNorm(args);
        (!norm.centres     ? cpu::rms_norm
         : norm.groups > 0 ? cpu::group_norm
                           : cpu::layer_norm)(norm, context);
      },
      [](const Args& args, const Context& context) {
        const Norm norm = kAsNorm(args);
        return (!norm.centres     ? cpu::rms_norm_workspace
                : norm.groups > 0 ? cpu::group_norm_workspace
                                  : cpu::layer_norm_workspace)(norm, context.threads);
      });
#ifdef LATENTOPS_HAS_CUDA
  cuda::add_kernel(
      schema,
      [](const Args& args, cuda::Queue& queue) {
        const Norm norm = kAsNorm(args);
        (norm.is_plain_rms() ? cuda::rms_norm : cuda::normalise)(norm, queue);
      },
      [](const Args& args) {
        const Norm norm = kAsNorm(args);
        return norm.is_plain_rms() ? 0 : cuda::norm_workspace(norm);
      });
#endif
}

template <auto kAsNorm, class Args>
void add_norm_backward(Schema<Args>& schema) {
  schema.backward_cost([](const Args& args) {
    const Norm norm = kAsNorm(args);
    return for_each_value(norm.saved(), norm.activation == Activation::none ? 14 : 44);
  });
  schema.backward_reference([](const Args& args, const Args& grad) {
    reference_norm_gradient(kAsNorm(args), kAsNorm(grad));
  });
  schema.backward_kernel(
      DeviceType::cpu,
      [](const Args& args, const Args& grad, const Context& context) {
        cpu::norm_gradient(kAsNorm(args), kAsNorm(grad), context);
      },
      [](const Args& args, const Context& context) {
        return cpu::norm_gradient_workspace(kAsNorm(args), context.threads);
      });
#ifdef LATENTOPS_HAS_CUDA
  cuda::add_backward_kernel(
      schema,
      [](const Args& args, const Args& grad, cuda::Queue& queue) {
        cuda::norm_gradient(kAsNorm(args), kAsNorm(grad), queue);
      },
      [](const Args& args) { return cuda::norm_gradient_workspace(kAsNorm(args)); });
#endif
}

}  // namespace latentops
