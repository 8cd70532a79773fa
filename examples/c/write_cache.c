/* Writes one small token into a paged cache through the C ABI, then shows a refused call. */
#include <latentops/latentops.h>
#include <stdio.h>

enum { PAGES = 2, PAGE_SIZE = 4, WIDTH = 4 };

static latentops_tensor floats(float* data, int32_t rank, const int64_t* shape) {
  return (latentops_tensor){.data = data, .dtype = LATENTOPS_FP32, .rank = rank, .shape = shape};
}

static void print_row(const char* name, const float* row) {
  printf("%s: %.2f %.2f %.2f %.2f\n", name, row[0], row[1], row[2], row[3]);
}

int main(void) {
  float token[] = {3, -3, 3, -3, /* the latent, then the key: */ 1, 2, 3, 4};
  float weights[] = {1, 2, 3, 4};
  float cosines[] = {0, 0, 0, 0};
  float sines[] = {1, 1, 1, 1};
  int64_t slot = 5;
  static float keys[PAGES * PAGE_SIZE][WIDTH];
  static float latents[PAGES * PAGE_SIZE][WIDTH];

  const int64_t cache_shape[] = {PAGES, PAGE_SIZE, 1, WIDTH};
  const latentops_tensor kv = floats(token, 4, (int64_t[]){1, 1, 1, WIDTH + WIDTH});
  const latentops_tensor gamma = floats(weights, 1, (int64_t[]){WIDTH});
  const latentops_tensor cos = floats(cosines, 4, (int64_t[]){1, 1, 1, WIDTH});
  const latentops_tensor sin = floats(sines, 4, (int64_t[]){1, 1, 1, WIDTH});
  const latentops_tensor index = {.data = &slot, .dtype = LATENTOPS_INT64};
  const latentops_tensor k_cache = floats(keys[0], 4, cache_shape);
  const latentops_tensor c_kv_cache = floats(latents[0], 4, cache_shape);
  const latentops_arg args[] = {latentops_tensor_arg("kv", &kv),
                                latentops_tensor_arg("gamma", &gamma),
                                latentops_tensor_arg("cos", &cos),
                                latentops_tensor_arg("sin", &sin),
                                latentops_tensor_arg("index", &index),
                                latentops_tensor_arg("k_cache", &k_cache),
                                latentops_tensor_arg("c_kv_cache", &c_kv_cache),
                                latentops_real_arg("epsilon", 1e-6),
                                latentops_text_arg("cache_mode", "PA")};
  const size_t count = sizeof args / sizeof args[0];

  if (latentops_call("kv_rmsnorm_rope_cache", args, count, NULL) != LATENTOPS_OK) {
    fprintf(stderr, "%s\n", latentops_last_error());
    return 1;
  }
  print_row("latent", latents[slot]);
  print_row("key", keys[slot]);

  slot = 8;
  if (latentops_call("kv_rmsnorm_rope_cache", args, count, NULL) != LATENTOPS_INDEX_ERROR) return 1;
  printf("refused: %s\n", latentops_last_error());
  return 0;
}
