// Prints the newest CUDA version whose code this machine's driver can run, as 12080 for 12.8.
// Prints nothing if there is no driver. See cuda.cmake.
#include <dlfcn.h>
#include <stdio.h>

enum { kComputeCapabilityMajor = 75, kNewestWithMachineCode = 9 };

static int needs_ptx(void* driver) {
  int (*init)(unsigned) = dlsym(driver, "cuInit");
  int (*attribute)(int*, int, int) = dlsym(driver, "cuDeviceGetAttribute");
  if (!init || !attribute || init(0) != 0) return 0;
  for (int device = 0, major = 0; attribute(&major, kComputeCapabilityMajor, device) == 0; ++device)
    if (major > kNewestWithMachineCode) return 1;
  return 0;
}

int main(void) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  int (*get_version)(int*) = driver ? dlsym(driver, "cuDriverGetVersion") : NULL;
  int version = 0;
  if (get_version && get_version(&version) == 0 && version > 0)
    printf("%d", needs_ptx(driver) ? version : version / 1000 * 1000 + 999);
  return 0;
}
