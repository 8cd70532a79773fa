/* The C boundary between the library and a plug-in. C++ plug-ins use latentops/plugin.h instead.
 *
 * A plug-in is a shared library that exports latentops_plugin(), and needs no symbol of ours. All
 * that it hands over must stay valid. The fields mean what they do in latentops/declaration.h. */
#ifndef LATENTOPS_PLUGIN_ABI_H_
#define LATENTOPS_PLUGIN_ABI_H_

#include "latentops/latentops.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using): this header is C. */

/* It goes up with any change below. A library loads every version up to its own. */
enum { LATENTOPS_PLUGIN_ABI = 3 };

typedef struct latentops_dims {
  int32_t rank;
  int64_t values[LATENTOPS_MAX_RANK];
} latentops_dims;

/* A tensor's field in an argument struct. An absent one has the type LATENTOPS_NONE. */
typedef struct latentops_view {
  void* data;
  int32_t dtype;
  int32_t device;
  int32_t device_index;
  uint8_t read_only;
  latentops_dims shape;
  latentops_dims strides; /* in elements */
} latentops_view;

/* One call of a hook. Only kernels and their workspace hooks get a context and tiles. */
typedef struct latentops_frame {
  const void* args; /* the argument struct; for a backward pass, followed by one of gradients */
  const latentops_context* context;
  int64_t tiles[4];
  int32_t device_index;
  /* The hook's answers. */
  int64_t size; /* of an axis or a workspace */
  double operations;
  double bytes; /* -1 for all of every tensor */
  int32_t in_bf16;
  char message[1024]; /* with any status but LATENTOPS_OK */
  /* From version 2, for kernels. */
  int32_t isa; /* a number of latentops/isa.h */
  int64_t stream_from_bytes;
  /* From version 3, for `declines`. */
  uint32_t site;
} latentops_frame;

/* Flags of a site. */
enum { LATENTOPS_FOLLOWS_OPERATOR = 1, LATENTOPS_IS_TRANSPOSED = 2, LATENTOPS_HOST_COMPILES = 4 };

/* `call` is NULL where there is none. */
typedef struct latentops_hook {
  latentops_status (*call)(const void* state, latentops_frame* frame);
  const void* state;
} latentops_hook;

typedef struct latentops_choice {
  const char* name;
  int32_t value;
} latentops_choice;

enum { LATENTOPS_ALL_AXES = 100, LATENTOPS_ALL_BUT_LAST_AXIS = 101 };

typedef struct latentops_axis {
  int32_t argument;
  int32_t axis;
  latentops_hook compute;
  int32_t reads_only_widths;
  int32_t adds;
} latentops_axis;

/* Flags of an argument. */
enum {
  LATENTOPS_OPTIONAL = 1,
  LATENTOPS_NUMBERED = 2,
  LATENTOPS_DIFFERENTIATED = 4,
  LATENTOPS_SAVED = 8
};

enum {
  LATENTOPS_AUTOCAST_KEEP = 0,
  LATENTOPS_AUTOCAST_CACHE = 1,
  LATENTOPS_AUTOCAST_LOW = 2,
  LATENTOPS_AUTOCAST_ACTIVATION = 3,
  LATENTOPS_AUTOCAST_WEIGHT = 4,
  LATENTOPS_AUTOCAST_FP32 = 5
};

/* Its field is a latentops_view, a double, an int64_t, a byte of 0 or 1, or an int32_t. */
typedef struct latentops_argument {
  const char* name;
  int32_t role;
  size_t offset;
  uint32_t flags;
  int32_t autocast;
  const int32_t* types;
  size_t type_count;
  const latentops_choice* choices;
  size_t choice_count;
  /* Of an output. */
  int32_t like;
  int32_t dtype;
  int32_t only_if;
  const latentops_axis* axes;
  size_t axis_count;
} latentops_argument;

typedef struct latentops_kernel {
  int32_t device;
  latentops_hook run;
  latentops_hook workspace_size;
} latentops_kernel;

typedef struct latentops_pass {
  const latentops_kernel* kernels;
  size_t kernel_count;
  latentops_hook reference;
  latentops_hook cost;
} latentops_pass;

typedef struct latentops_tile {
  const char* name;
  int64_t standard;
  const int64_t* candidates;
  size_t candidate_count;
  int32_t changes_bits;
} latentops_tile;

typedef struct latentops_operator {
  const char* name;
  const void* defaults; /* an argument struct */
  size_t args_size;
  const latentops_argument* arguments;
  size_t argument_count;
  latentops_hook check;
  latentops_hook check_indices;
  latentops_pass forward;
  latentops_pass backward;
  const latentops_tile* tiles;
  size_t tile_count;
  int32_t fp64_by_reference;
  const char* const* patterns;
  size_t pattern_count;
} latentops_operator;

typedef struct latentops_plugin_info {
  uint32_t abi; /* LATENTOPS_PLUGIN_ABI; the first field in every version */
  const char* name;
  const char* error; /* NULL, or why the operators could not be declared */
  const latentops_operator* operators;
  size_t operator_count;
  /* From version 2: NULL, or a text in UTF-8 for each operator. */
  const char* const* descriptions;
  /* From version 3: NULL, or a hook for each operator. It returns LATENTOPS_OK, with its reason in
   * the frame's message, which starts empty. */
  const latentops_hook* declines;
} latentops_plugin_info;

/* A build that compiles plug-ins into the library gives each entry point a name of its own. */
#ifndef LATENTOPS_PLUGIN_ENTRY
#define LATENTOPS_PLUGIN_ENTRY latentops_plugin
#endif

LATENTOPS_API const latentops_plugin_info* LATENTOPS_PLUGIN_ENTRY(void);

/* NOLINTEND(modernize-use-using) */

#ifdef __cplusplus
}
#endif

#endif /* LATENTOPS_PLUGIN_ABI_H_ */
