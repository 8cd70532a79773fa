/* A plug-in in plain C. negate(x) gives -x, for dense fp32. */
#include <latentops/plugin_abi.h>

#ifndef NAME
#define NAME "negate"
#endif
#ifndef ABI
#define ABI 1
#endif

typedef struct {
  latentops_view x, y;
} Args;

static latentops_status negate(const void* state, latentops_frame* frame) {
  const Args* args = frame->args;
  (void)state;
  for (int64_t i = 0; i < args->x.shape.values[0]; ++i)
    ((float*)args->y.data)[i] = -((const float*)args->x.data)[i];
  return LATENTOPS_OK;
}

static const Args kDefaults;
static const int32_t kTypes[] = {LATENTOPS_FP32};
static const latentops_axis kAxes[] = {{.argument = 0, .axis = 0}};
static const latentops_argument kArguments[] = {
    {.name = "x", .role = LATENTOPS_ROLE_INPUT, .types = kTypes, .type_count = 1},
    {.name = "y",
     .role = LATENTOPS_ROLE_OUTPUT,
     .offset = offsetof(Args, y),
     .only_if = -1,
     .axes = kAxes,
     .axis_count = 1}};
static const latentops_kernel kKernels[] = {{.device = LATENTOPS_CPU, .run = {.call = negate}}};
static const latentops_operator kOperator = {.name = NAME,
                                             .defaults = &kDefaults,
                                             .args_size = sizeof(Args),
                                             .arguments = kArguments,
                                             .argument_count = 2,
                                             .forward = {.kernels = kKernels, .kernel_count = 1}};

const latentops_plugin_info* latentops_plugin(void) {
  static const latentops_plugin_info kInfo = {
      .abi = ABI, .name = "in \"C\" \xff", .operators = &kOperator, .operator_count = 1};
  return &kInfo;
}
