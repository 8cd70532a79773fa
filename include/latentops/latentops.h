/* The C ABI: calls any registered operator, with arguments given by name.
 *
 * No function throws or aborts. One that fails returns a status, leaves a message in
 * latentops_last_error(), and has written to no tensor. All may be called from any thread. */
#ifndef LATENTOPS_LATENTOPS_H_
#define LATENTOPS_LATENTOPS_H_

#include <stddef.h>
#include <stdint.h>

#include "latentops/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using, modernize-use-nullptr): this header is C. */

enum { LATENTOPS_MAX_RANK = 8 };

typedef int32_t latentops_status;
enum {
  LATENTOPS_OK = 0,
  LATENTOPS_TYPE_ERROR = 1,  /* a wrong element type or device */
  LATENTOPS_VALUE_ERROR = 2, /* a wrong name, shape or option; an output that cannot be written */
  LATENTOPS_INDEX_ERROR = 3, /* an index past the end of a cache */
  LATENTOPS_OUT_OF_MEMORY = 4,
  LATENTOPS_INTERNAL_ERROR = 5, /* also an exception from a plug-in, which may have written */
  LATENTOPS_DEVICE_ERROR = 6    /* a failure of the CUDA runtime; outputs may be partly written */
};

/* Element types. */
enum {
  LATENTOPS_NONE = 0,
  LATENTOPS_FP32 = 1,
  LATENTOPS_FP16 = 2,
  LATENTOPS_BF16 = 3,
  LATENTOPS_FP8_E4M3FN = 4,
  LATENTOPS_FP8_E5M2 = 5,
  LATENTOPS_INT8 = 6,
  LATENTOPS_INT32 = 7,
  LATENTOPS_INT64 = 8,
  LATENTOPS_UINT8 = 9,
  LATENTOPS_BOOL = 10, /* one byte; nonzero is true */
  LATENTOPS_FP64 = 11
};

/* Devices. */
enum { LATENTOPS_CPU = 0, LATENTOPS_CUDA = 1 };

/* Tensor flags. */
enum { LATENTOPS_READ_ONLY = 1 };

/* A view of the caller's memory. The fields after `shape` may be left zero. */
typedef struct latentops_tensor {
  void* data;
  int32_t dtype;
  int32_t rank;
  const int64_t* shape;
  const int64_t* strides; /* in elements; NULL for row-major */
  int32_t device;
  int32_t device_index;
  uint64_t flags;
} latentops_tensor;

/* Kinds of value. A flag is the integer 0 or 1, and a choice is its name as text. */
enum { LATENTOPS_TENSOR = 0, LATENTOPS_REAL = 1, LATENTOPS_INTEGER = 2, LATENTOPS_TEXT = 3 };

typedef struct latentops_arg {
  const char* name;
  int32_t kind;
  union {
    const latentops_tensor* tensor; /* NULL for an absent one */
    double real;
    int64_t integer;
    const char* text;
  } value;
} latentops_arg;

/* Optional. Set `size` to sizeof(latentops_context), and leave zero what you do not need. */
typedef struct latentops_context {
  size_t size;
  void* workspace; /* on the tensors' device; NULL lets the call allocate its own */
  size_t workspace_size;
  /* The caller's thread pool: runs work(job, i) for each i below `workers`, and waits for all. */
  void (*parallel_for)(void* pool, int workers, void (*work)(void* job, int worker), void* job);
  void* pool;
  int32_t threads;   /* 0 for the process's setting */
  int32_t reference; /* nonzero runs the plain scalar definition */
  void* stream;      /* a cudaStream_t, for CUDA tensors */
} latentops_context;

/* Runs an operator. Options left out take their defaults. `context` may be NULL. */
LATENTOPS_API latentops_status latentops_call(const char* op, const latentops_arg* args,
                                              size_t count, const latentops_context* context);

typedef struct latentops_tensor_spec {
  int32_t dtype; /* LATENTOPS_NONE for an output that the arguments do not ask for */
  int32_t rank;
  int64_t shape[LATENTOPS_MAX_RANK];
} latentops_tensor_spec;

/* What the named output must look like, and how much workspace the call needs.
 * Neither needs the outputs among `args`, and neither reads a tensor's data. */
LATENTOPS_API latentops_status latentops_output_spec(const char* op, const latentops_arg* args,
                                                     size_t count, const char* output,
                                                     latentops_tensor_spec* spec);
LATENTOPS_API latentops_status latentops_workspace_size(const char* op, const latentops_arg* args,
                                                        size_t count,
                                                        const latentops_context* context,
                                                        size_t* bytes);

/* Waits for the GPUs, and reports a bad index that a kernel has skipped; see latentops/runtime.h.
 */
LATENTOPS_API latentops_status latentops_check_device_errors(void);

/* The message of this thread's last failure. It stays valid until the next one. */
LATENTOPS_API const char* latentops_last_error(void);

/* What an argument is. */
enum {
  LATENTOPS_ROLE_INPUT = 0,
  LATENTOPS_ROLE_UPDATED = 1,
  LATENTOPS_ROLE_OUTPUT = 2,
  LATENTOPS_ROLE_REAL = 3,
  LATENTOPS_ROLE_INTEGER = 4,
  LATENTOPS_ROLE_FLAG = 5,
  LATENTOPS_ROLE_CHOICE = 6
};

/* List operators and their arguments. `*name` is NULL past the last. Names live for ever. */
LATENTOPS_API latentops_status latentops_operator_at(size_t position, const char** name);
LATENTOPS_API latentops_status latentops_argument_at(const char* op, size_t position,
                                                     const char** name, int32_t* role);

/* Registers a plug-in's operators, all or none; see latentops/runtime.h. */
LATENTOPS_API latentops_status latentops_load_plugin(const char* path, int32_t replace);

LATENTOPS_API const char* latentops_version(void);

/* Settings of the whole process; see latentops/runtime.h. */
LATENTOPS_API latentops_status latentops_num_threads(int32_t* threads);
LATENTOPS_API latentops_status latentops_set_num_threads(int32_t threads);
LATENTOPS_API latentops_status latentops_isa(const char** name);
LATENTOPS_API latentops_status latentops_set_max_isa(const char* name);
LATENTOPS_API latentops_status latentops_set_streaming(const char* policy);
/* See latentops/tiling.h. */
LATENTOPS_API latentops_status latentops_set_tile(const char* op, const char* tile, int64_t size);

static inline latentops_arg latentops_tensor_arg(const char* name, const latentops_tensor* value) {
  latentops_arg arg = {name, LATENTOPS_TENSOR, {value}};
  return arg;
}

static inline latentops_arg latentops_real_arg(const char* name, double value) {
  latentops_arg arg = {name, LATENTOPS_REAL, {NULL}};
  arg.value.real = value;
  return arg;
}

static inline latentops_arg latentops_integer_arg(const char* name, int64_t value) {
  latentops_arg arg = {name, LATENTOPS_INTEGER, {NULL}};
  arg.value.integer = value;
  return arg;
}

static inline latentops_arg latentops_text_arg(const char* name, const char* value) {
  latentops_arg arg = {name, LATENTOPS_TEXT, {NULL}};
  arg.value.text = value;
  return arg;
}

/* NOLINTEND(modernize-use-using, modernize-use-nullptr) */

#ifdef __cplusplus
}
#endif

#endif /* LATENTOPS_LATENTOPS_H_ */
