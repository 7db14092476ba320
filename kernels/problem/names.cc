#include "normd/kernels/types.h"

namespace normd {

const char* Name(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "float64", "int8"};
  return kNames[static_cast<int>(dtype)];
}

const char* Name(Kind kind) {
  constexpr const char* kNames[] = {"batch", "batch_per_activation", "group", "instance", "layer",
                                    "rms"};
  return kNames[static_cast<int>(kind)];
}

const char* Name(Pass pass) {
  constexpr const char* kNames[] = {"Forward", "Backward", "ComputeMoments", "ComputeGradientSums"};
  return kNames[static_cast<int>(pass)];
}

const char* Name(Operand operand) {
  constexpr const char* kNames[kNumOperands] = {"x",
                                                "dy",
                                                "residual",
                                                "scale",
                                                "bias",
                                                "running_mean",
                                                "running_variance",
                                                "saved_mean",
                                                "saved_inv_variance",
                                                "moments",
                                                "gradient_sums",
                                                "y",
                                                "dx",
                                                "dresidual",
                                                "dscale",
                                                "dbias",
                                                "saved_mean",
                                                "saved_inv_variance",
                                                "running_mean",
                                                "running_variance",
                                                "shard"};
  return kNames[operand];
}

}  // namespace normd
