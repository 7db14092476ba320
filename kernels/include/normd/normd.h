// normd's kernels for plain C, on DLPack tensors. docs/library.md has a whole example.
//
// Make a plan once for each shape, and run it on any number of tensors of that shape. Everything
// here is thread-safe. Plans for the CPU need no driver, and also work in the child of a fork.

#ifndef NORMD_NORMD_H_
#define NORMD_NORMD_H_

// NOLINTBEGIN: this is C, to which the checks for C++ do not apply.

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Later releases may add values to every enum here, and never change the existing ones.

typedef enum normd_status {
  NORMD_OK = 0,
  NORMD_INVALID_ARGUMENT = 1,
  NORMD_UNAVAILABLE = 2,  // There is no such GPU or no driver, or the build lacks CUDA.
  NORMD_OUT_OF_MEMORY = 3,
  NORMD_INTERNAL = 4,  // CUDA reported an error, perhaps of earlier work on the device.
} normd_status;

typedef enum normd_pass {
  NORMD_PASS_FORWARD = 0,
  NORMD_PASS_BACKWARD = 1,
  // These two give one rank's NORMD_SHARD for a synchronized batch, group or instance norm.
  NORMD_PASS_MOMENTS = 2,
  NORMD_PASS_GRADIENT_SUMS = 3,
} normd_pass;

typedef enum normd_kind {
  NORMD_KIND_BATCH = 0,
  NORMD_KIND_BATCH_PER_ACTIVATION = 1,
  NORMD_KIND_GROUP = 2,
  NORMD_KIND_INSTANCE = 3,
  NORMD_KIND_LAYER = 4,
  NORMD_KIND_RMS = 5,
} normd_kind;

// Which axis of the shape holds the channels. The strides say how the axes lie in memory.
typedef enum normd_layout {
  NORMD_LAYOUT_CHANNELS_FIRST = 0,
  NORMD_LAYOUT_CHANNELS_LAST = 1,
} normd_layout;

typedef enum normd_mode {
  NORMD_MODE_UNSET = 0,  // This means training. A call with running statistics must set a mode.
  NORMD_MODE_TRAINING = 1,
  NORMD_MODE_INFERENCE = 2,
} normd_mode;

typedef enum normd_activation {
  NORMD_ACTIVATION_NONE = 0,
  NORMD_ACTIVATION_RELU = 1,
  NORMD_ACTIVATION_LEAKY_RELU = 2,
  NORMD_ACTIVATION_SILU = 3,
  NORMD_ACTIVATION_GELU = 4,
  NORMD_ACTIVATION_GELU_TANH = 5,
  NORMD_ACTIVATION_RELU6 = 6,
  NORMD_ACTIVATION_HARDSWISH = 7,
} normd_activation;

// The part that a tensor plays in a call. docs/semantics.md gives the shapes and types.
typedef enum normd_operand {
  NORMD_X = 0,
  NORMD_DY = 1,
  NORMD_RESIDUAL = 2,
  NORMD_SCALE = 3,
  NORMD_BIAS = 4,
  // A forward pass in training mode updates these two in place.
  NORMD_RUNNING_MEAN = 5,
  NORMD_RUNNING_VARIANCE = 6,
  // The forward pass writes these two, and the backward pass reads them.
  NORMD_SAVED_MEAN = 7,
  NORMD_SAVED_INV_VARIANCE = 8,
  // These two are all ranks' shards, merged.
  NORMD_MOMENTS = 9,
  NORMD_GRADIENT_SUMS = 10,
  NORMD_Y = 11,
  NORMD_DX = 12,
  NORMD_DRESIDUAL = 13,
  NORMD_DSCALE = 14,
  NORMD_DBIAS = 15,
  NORMD_SHARD = 20,
  NORMD_ADDEND = 21,
  NORMD_DSUM = 22,
  // This is dense int64 [N], on the device of x. A bad length is refused on the CPU. On a GPU,
  // it makes NaN of its sample.
  NORMD_LENGTHS = 23,
  NORMD_SUM = 24,
  NORMD_DADDEND = 25,
  NORMD_SAVED_Y = 26,
} normd_operand;

typedef struct normd_tensor {
  normd_operand operand;
  const DLTensor* tensor;
} normd_tensor;

// Start from NORMD_DESCRIPTOR_INIT. Later releases add fields only at the end, and `size` tells the
// library which of them the caller knows.
typedef struct normd_descriptor {
  size_t size;
  double epsilon;
  double momentum;
  double leaky_relu_alpha;
  normd_pass pass;
  normd_kind kind;
  normd_layout layout;
  normd_mode mode;
  normd_activation activation;
  int32_t biased_running_variance;
  int64_t groups;       // For group norm only.
  const int64_t* axes;  // For layer and RMS norm only. With none, they take the last axis.
  size_t num_axes;
  // The size of one step of an int8 x, and of an int8 y.
  double x_quant_scale;
  double y_quant_scale;
  // Set this if other streams run long kernels. The plan then never waits for the whole GPU.
  int32_t shared_gpu;
  int32_t cpu_threads;  // 0 is the same as 1. The results do not depend on it.
  double scale_offset;  // It is added to the scale.
} normd_descriptor;

#define NORMD_DESCRIPTOR_INIT \
  {.size = sizeof(normd_descriptor), .epsilon = 1e-5, .momentum = 0.1, .leaky_relu_alpha = 0.01}

typedef struct normd_plan normd_plan;

// Plans a call with these inputs and outputs, which are all on the CPU or all on one CUDA device.
// It looks at their types, shapes and strides, and not at their data. The first plan for a GPU
// loads the kernels, which takes a moment.
normd_status normd_plan_create(const normd_descriptor* descriptor, const normd_tensor* tensors,
                               size_t num_tensors, normd_plan** plan);

// Work that the plan has enqueued may still be running. A null plan is ignored.
void normd_plan_destroy(normd_plan* plan);

size_t normd_plan_workspace_bytes(const normd_plan* plan);

// One line about how the plan runs, which lives as long as the plan.
const char* normd_plan_describe(const normd_plan* plan);

// Runs the plan on tensors like those that it was made for, in any order. No output may overlap
// another tensor. The workspace is on their device, aligned to 16 bytes, and need not be cleared.
//
// On a GPU this only enqueues kernels on `stream`, a cudaStream_t. It neither allocates nor waits,
// so it can be captured in a graph. On the CPU it returns when the work is done.
normd_status normd_plan_run(const normd_plan* plan, const normd_tensor* tensors, size_t num_tensors,
                            void* workspace, size_t workspace_bytes, void* stream);

// Adds one rank's shard from `pass` to `total`, which starts as zeros. Both are on the host, and
// have three values for each statistic. Ranks that merge in the same order get the same bits.
void normd_merge_shard(normd_pass pass, const double* shard, double* total, size_t statistics);

// The cause of this thread's latest failure. It lasts until the thread's next failure.
const char* normd_last_error(void);

const char* normd_version(void);

#ifdef __cplusplus
}
#endif

// NOLINTEND

#endif  // NORMD_NORMD_H_
