/* A plug-in in plain C, as one built for version 1 of the ABI. negate(x) gives -x, for dense fp32.
 * It spells out that version's layout and numbers, so that it cannot follow a change of the header.
 */
#include <stddef.h>
#include <stdint.h>

#ifndef NAME
#define NAME "negate"
#endif
#ifndef ABI
#define ABI 1
#endif

typedef struct {
  float* data;
  int32_t dtype, device, device_index, read_only;
  int64_t rank, shape[8], stride_count, strides[8];
} View;

typedef struct {
  View x, y;
} Args;

typedef struct {
  int32_t (*call)(const void* state, const Args* const* frame);
  const void* state;
} Hook;

typedef struct {
  int32_t argument, axis;
  Hook compute;
  int32_t reads_only_widths, adds;
} Axis;

typedef struct {
  const char* name;
  int32_t role;
  size_t offset;
  int32_t flags, autocast;
  const int32_t* types;
  size_t type_count, choices[2];
  int32_t like, dtype, only_if;
  const Axis* axes;
  size_t axis_count;
} Argument;

typedef struct {
  int32_t device;
  Hook run, workspace_size;
} Kernel;

typedef struct {
  const Kernel* kernels;
  size_t count;
  Hook reference, cost;
} Pass;

typedef struct {
  const char* name;
  const Args* defaults;
  size_t args_size;
  const Argument* arguments;
  size_t argument_count;
  Hook check, check_indices;
  Pass forward, backward;
  size_t tiles[2];
  int32_t fp64_by_reference;
  size_t patterns[2];
} Operator;

typedef struct {
  uint32_t abi;
  const char *name, *error;
  const Operator* operators;
  size_t count;
} Info;

static int32_t negate(const void* state, const Args* const* frame) {
  const Args* args = *frame;
  (void)state;
  for (int64_t i = 0; i < args->x.shape[0]; ++i)
    args->y.data[i] = -args->x.data[i * args->x.strides[0]];
  return 0;
}

static const Args kDefaults;
static const int32_t kFp32 = 1;
static const Axis kFirstAxis;
static const Argument kArguments[] = {{.name = "x", .role = 0, .types = &kFp32, .type_count = 1},
                                      {.name = "y",
                                       .role = 2,
                                       .offset = sizeof(View),
                                       .only_if = -1,
                                       .axes = &kFirstAxis,
                                       .axis_count = 1}};
static const Kernel kKernel = {.run = {.call = negate}};
static const Operator kOperator = {.name = NAME,
                                   .defaults = &kDefaults,
                                   .args_size = sizeof(Args),
                                   .arguments = kArguments,
                                   .argument_count = 2,
                                   .forward = {.kernels = &kKernel, .count = 1}};

const Info* latentops_plugin(void) {
  static const Info kInfo = {
      .abi = ABI, .name = "in \"C\" \xff", .operators = &kOperator, .count = 1};
  return &kInfo;
}
