/* Calls every function of the C ABI, and checks each answer. Its argument is plugin.cc's library.
 * It prints "ok", or the check that failed. */
#include <latentops/latentops.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) check(condition, #condition)
#define SUCCEEDS(call) check((call) == LATENTOPS_OK, #call)
#define COUNT(array) (sizeof(array) / sizeof(array)[0])

static void check(int holds, const char* text) {
  if (holds) return;
  printf("failed: %s\nlast error: %s\n", text, latentops_last_error());
  exit(1);
}

static int is_near(const float* got, const float* expected, int count) {
  for (int i = 0; i < count; ++i) {
    const float error = got[i] - expected[i];
    if (!(error < 1e-4F && error > -1e-4F)) return 0;
  }
  return 1;
}

static latentops_tensor view(void* data, int32_t dtype, int32_t rank, const int64_t* shape) {
  return (latentops_tensor){.data = data, .dtype = dtype, .rank = rank, .shape = shape};
}

static void change_settings(void) {
  int32_t threads = 0;
  const char* isa = NULL;
  CHECK(strchr(latentops_version(), '.') != NULL);
  SUCCEEDS(latentops_set_num_threads(2));
  SUCCEEDS(latentops_num_threads(&threads));
  CHECK(threads == 2);
  SUCCEEDS(latentops_set_max_isa("portable"));
  SUCCEEDS(latentops_isa(&isa));
  CHECK(strcmp(isa, "portable") == 0);
  SUCCEEDS(latentops_set_streaming("never"));
  SUCCEEDS(latentops_set_tile("attention", "keys", 48));
  SUCCEEDS(latentops_check_device_errors());
}

static void list_operators(void) {
  const char* name = "";
  int32_t role = -1;
  for (size_t i = 0; name != NULL && strcmp(name, "rms_norm") != 0; ++i)
    SUCCEEDS(latentops_operator_at(i, &name));
  CHECK(name != NULL);
  SUCCEEDS(latentops_argument_at("rms_norm", 2, &name, &role));
  CHECK(strcmp(name, "epsilon") == 0 && role == LATENTOPS_ROLE_REAL);
}

/* A strided, read-only input; a workspace of our own; and two refusals. */
static void normalise(void) {
  float values[] = {3, -3, 99, 0, 0, 99}, weights[] = {1, 2}, result[4];
  latentops_tensor x = view(values, LATENTOPS_FP32, 2, (int64_t[]){2, 2});
  latentops_tensor gamma = view(weights, LATENTOPS_FP32, 1, x.shape);
  latentops_tensor out = view(result, LATENTOPS_FP32, 2, x.shape);
  x.strides = (int64_t[]){3, 1};
  x.flags = LATENTOPS_READ_ONLY;
  const latentops_arg args[] = {latentops_tensor_arg("gamma", &gamma),
                                latentops_real_arg("epsilon", 7), latentops_tensor_arg("x", &x),
                                latentops_tensor_arg("out", &out)};

  latentops_tensor_spec spec;
  SUCCEEDS(latentops_output_spec("rms_norm", args, 3, "out", &spec));
  CHECK(spec.dtype == LATENTOPS_FP32 && spec.rank == 2 && spec.shape[0] == 2 && spec.shape[1] == 2);
  latentops_context context = {.size = sizeof context, .threads = 1};
  SUCCEEDS(latentops_workspace_size("rms_norm", args, 3, &context, &context.workspace_size));
  context.workspace = malloc(context.workspace_size);
  for (context.reference = 0; context.reference < 2; ++context.reference) {
    memset(result, 0, sizeof result);
    SUCCEEDS(latentops_call("rms_norm", args, COUNT(args), &context));
    CHECK(is_near(result, (float[]){0.75F, -1.5F, 0, 0}, 4)); /* 3 / sqrt(9 + 7) is 0.75 */
  }
  free(context.workspace);

  out.flags = LATENTOPS_READ_ONLY;
  CHECK(latentops_call("rms_norm", args, COUNT(args), NULL) == LATENTOPS_VALUE_ERROR);
  out.flags = 0;
  gamma.dtype = LATENTOPS_INT32;
  CHECK(latentops_call("rms_norm", args, COUNT(args), NULL) == LATENTOPS_TYPE_ERROR);
  CHECK(strstr(latentops_last_error(), "gamma") != NULL);
}

/* Two rows go into a bf16 cache, and come back in the other order. */
static void use_a_cache(void) {
  float tokens[] = {1, 2, 3, 4, 5, 6, 7, 8}, latents[4], keys[4];
  int32_t places[] = {3, 0};
  uint16_t memory[4][4] = {{0}};
  const latentops_tensor rows = view(memory, LATENTOPS_BF16, 3, (int64_t[]){2, 2, 4});
  const latentops_tensor kv = view(tokens, LATENTOPS_FP32, 2, (int64_t[]){2, 4});
  const latentops_tensor slots = view(places, LATENTOPS_INT32, 1, (int64_t[]){2});
  const latentops_tensor latent = view(latents, LATENTOPS_FP32, 2, (int64_t[]){2, 2});
  const latentops_tensor rope = view(keys, LATENTOPS_FP32, 2, (int64_t[]){2, 2});
  const latentops_arg write[] = {
      latentops_tensor_arg("cache_latent", &rows), latentops_integer_arg("cache_latent_dim", 2),
      latentops_text_arg("cache_layout", "nd"),    latentops_tensor_arg("kv", &kv),
      latentops_tensor_arg("gamma", NULL),         latentops_tensor_arg("slots", &slots)};
  const latentops_arg read[] = {write[0], write[1], write[5],
                                latentops_tensor_arg("latent", &latent),
                                latentops_tensor_arg("rope", &rope)};
  SUCCEEDS(latentops_call("cache_write", write, COUNT(write), NULL));
  CHECK(memory[3][0] == 0x3F80); /* 1 in bf16 */
  places[0] = 0, places[1] = 3;
  SUCCEEDS(latentops_call("cache_read", read, COUNT(read), NULL));
  CHECK(is_near(latents, (float[]){5, 6, 1, 2}, 4) && is_near(keys, (float[]){7, 8, 3, 4}, 4));
  places[0] = 4;
  CHECK(latentops_call("cache_write", write, COUNT(write), NULL) == LATENTOPS_INDEX_ERROR);
}

static void run_in_turn(void* jobs, int workers, void (*work)(void* job, int worker), void* job) {
  for (int worker = 0; worker < workers; ++worker) work(job, worker);
  *(int*)jobs += workers;
}

/* The plug-in's kernel runs on our own thread pool. */
static void use_a_plugin(const char* path) {
  float values[] = {1, 2, 3, 4, 5, 6, 7, 8}, result[8];
  int jobs = 0;
  const latentops_tensor x = view(values, LATENTOPS_FP32, 1, (int64_t[]){8});
  const latentops_tensor y = view(result, LATENTOPS_FP32, 1, x.shape);
  const latentops_arg args[] = {latentops_tensor_arg("x", &x), latentops_real_arg("alpha", 0.5),
                                latentops_text_arg("sign", "minus"), latentops_tensor_arg("y", &y)};
  const latentops_context context = {
      .size = sizeof context, .parallel_for = run_in_turn, .pool = &jobs, .threads = 2};
  SUCCEEDS(latentops_load_plugin(path, 0));
  SUCCEEDS(latentops_call("released_scale", args, COUNT(args), &context));
  CHECK(is_near(result, (float[]){-0.5F, -1, -1.5F, -2, -2.5F, -3, -3.5F, -4}, 8) && jobs == 2);
}

int main(int count, char** arguments) {
  CHECK(count == 2);
  change_settings();
  list_operators();
  normalise();
  use_a_cache();
  use_a_plugin(arguments[1]);
  puts("ok");
  return 0;
}
