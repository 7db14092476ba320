// Layer norm over two rows. Build it with
//   cc example.c $(pkg-config --cflags --libs normd)
// or, to run it on the GPU,
//   nvcc -DON_GPU example.c $(pkg-config --cflags --libs normd)

#include <normd/normd.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef ON_GPU
#include <cuda_runtime_api.h>

static const DLDevice device = {kDLCUDA, 0};

// Both the host and the GPU can reach managed memory, which keeps this example short.
static void* allocate(size_t bytes) {
  void* memory = NULL;
  cudaMallocManaged(&memory, bytes, cudaMemAttachGlobal);
  return memory;
}
static void wait_for_device(void) { cudaDeviceSynchronize(); }
#else
static const DLDevice device = {kDLCPU, 0};

static void* allocate(size_t bytes) { return malloc(bytes); }
static void wait_for_device(void) {}
#endif

static void check(normd_status status) {
  if (status == NORMD_OK) return;
  fprintf(stderr, "normd: %s\n", normd_last_error());
  exit(1);
}

int main(void) {
  float* x = allocate(10 * sizeof(float));
  if (x == NULL) return 1;
  float *y = x + 4, *mean = x + 8;
  x[0] = 1, x[1] = 5, x[2] = 10, x[3] = 14;

  int64_t shape[] = {2, 2};
  const DLDataType float32 = {kDLFloat, 32, 1};
  const DLTensor x_tensor = {x, device, 2, float32, shape, NULL, 0};
  const DLTensor y_tensor = {y, device, 2, float32, shape, NULL, 0};
  const DLTensor mean_tensor = {mean, device, 1, float32, shape, NULL, 0};
  const normd_tensor tensors[] = {
      {NORMD_X, &x_tensor}, {NORMD_Y, &y_tensor}, {NORMD_SAVED_MEAN, &mean_tensor}};

  normd_descriptor descriptor = NORMD_DESCRIPTOR_INIT;
  descriptor.kind = NORMD_KIND_LAYER;
  descriptor.epsilon = 12;

  normd_plan* plan = NULL;
  check(normd_plan_create(&descriptor, tensors, 3, &plan));
  const size_t workspace_bytes = normd_plan_workspace_bytes(plan);
  check(normd_plan_run(plan, tensors, 3, allocate(workspace_bytes), workspace_bytes, NULL));
  wait_for_device();
  normd_plan_destroy(plan);

  printf("y = %g %g %g %g, mean = %g %g\n", y[0], y[1], y[2], y[3], mean[0], mean[1]);
  return 0;
}
