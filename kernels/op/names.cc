#include "kernels/op/activations.h"
#include "normd/kernels/types.h"

namespace normd {

const char* Name(DType dtype) { return InfoOf(dtype).name; }

const char* Name(Activation activation) {
  const char* name = "";
  internal::WithActivation(activation, [&](auto function) { name = function.kName; });
  return name;
}

const char* Name(Kind kind) {
  switch (kind) {
    case Kind::kBatch:
      return "batch";
    case Kind::kBatchPerActivation:
      return "batch_per_activation";
    case Kind::kGroup:
      return "group";
    case Kind::kInstance:
      return "instance";
    case Kind::kLayer:
      return "layer";
    case Kind::kRms:
      return "rms";
  }
  return "";
}

const char* Name(Pass pass) {
  switch (pass) {
    case Pass::kForward:
      return "Forward";
    case Pass::kBackward:
      return "Backward";
    case Pass::kMoments:
      return "ComputeMoments";
    case Pass::kGradientSums:
      return "ComputeGradientSums";
  }
  return "";
}

}  // namespace normd
