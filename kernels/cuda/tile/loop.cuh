// A step of a tile kernel is so short that branching on the operation's options takes a good part
// of its time. So the usual case has a loop of its own for each activation, with no such branch.
// All loops give the same bits.

#ifndef KERNELS_CUDA_TILE_LOOP_CUH_
#define KERNELS_CUDA_TILE_LOOP_CUH_

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/tile/args.h"

namespace normd::internal {

template <bool kIsGeneral>
struct AnyActivationLoop {
  static constexpr bool kGeneral = kIsGeneral;

  NORMD_DEVICE static bool Activates(const Operation& op) {
    return op.activation != Activation::kNone;
  }
  template <int kElements>
  NORMD_DEVICE static void Activate(const Operation& op, float (&z)[kElements]) {
    internal::Activate(op, z);
  }
  template <int kElements>
  NORMD_DEVICE static void ActivationGradient(const Operation& op, const float (&z)[kElements],
                                              float (&dy)[kElements]) {
    internal::ActivationGradient(op, z, dy);
  }
};

using GeneralLoop = AnyActivationLoop<true>;

// These two are for TileArgs::usual.
using PaddedLoop = AnyActivationLoop<false>;

template <typename Function>
struct UsualLoop {
  static constexpr bool kGeneral = false;

  NORMD_DEVICE static bool Activates(const Operation& /*op*/) {
    return !std::is_same_v<Function, Identity>;
  }
  template <int kElements>
  NORMD_DEVICE static void Activate(const Operation& op, float (&z)[kElements]) {
    internal::Activate(Function(), op, z);
  }
  template <int kElements>
  NORMD_DEVICE static void ActivationGradient(const Operation& op, const float (&z)[kElements],
                                              float (&dy)[kElements]) {
    internal::ActivationGradient(Function(), op, z, dy);
  }
};

// Calls body with the loop that suits a launch. Only plain kernels have one for each activation,
// and only if it is short enough for a branch to matter.
template <typename WalkT>
struct PickLoop {
  const Operation& op;
  bool usual;

  template <typename Body>
  NORMD_DEVICE void operator()(const Body& body) const {
    if constexpr (WalkT::kPlain) {
      bool done = false;
      if (usual) {
        WithActivation(op.activation, [&]<typename Function>(Function) {
          if constexpr (Function::kInstructions.value < 8) {
            body(UsualLoop<Function>());
            done = true;
          }
        });
      }
      if (done) return;
    } else if constexpr (WalkT::kExtended) {
      if (usual) return body(PaddedLoop());
    }
    body(GeneralLoop());
  }
};

// For a step that gains nothing from a loop of its own.
struct OneLoop {
  template <typename Body>
  NORMD_DEVICE void operator()(const Body& body) const {
    body(GeneralLoop());
  }
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_LOOP_CUH_
