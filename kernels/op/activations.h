// The one definition of each activation, for the host and the device.
//
// Value(z) is the activation of z, and Gradient(z, dy) is the gradient at its input z. Both are
// written so that NaN passes through. `Math` supplies the arithmetic of a back end, as ExactMath
// below does for the general path. kOnlySelects says that the gradient is always dy or 0, and so
// is exact in any type.

#ifndef KERNELS_OP_ACTIVATIONS_H_
#define KERNELS_OP_ACTIVATIONS_H_

#include <cmath>

#include "normd/kernels/types.h"

namespace normd::internal {

struct ExactMath {
  // Whether std::fma is a single instruction.
  static constexpr bool kFuses = false;

  NORMD_HOST_DEVICE static double Exp(double x) { return std::exp(x); }
  NORMD_HOST_DEVICE static double Divide(double a, double b) { return a / b; }
  NORMD_HOST_DEVICE static double PositivePart(double x) { return x < 0 ? 0 : x; }
};

struct Identity {
  static constexpr const char* kName = "none";
  static constexpr bool kOnlySelects = true;

  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Value(Math, Real z, Real /*alpha*/) {
    return z;
  }
  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Gradient(Math, Real /*z*/, Real dy, Real /*alpha*/) {
    return dy;
  }
};

struct Relu {
  static constexpr const char* kName = "relu";
  static constexpr bool kOnlySelects = true;

  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Value(Math, Real z, Real /*alpha*/) {
    return Math::PositivePart(z);
  }
  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Gradient(Math, Real z, Real dy, Real /*alpha*/) {
    return z <= 0 ? 0 : dy;
  }
};

struct LeakyRelu {
  static constexpr const char* kName = "leaky_relu";
  static constexpr bool kOnlySelects = false;

  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Value(Math, Real z, Real alpha) {
    return z < 0 ? z * alpha : z;
  }
  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Gradient(Math, Real z, Real dy, Real alpha) {
    return z <= 0 ? dy * alpha : dy;
  }
};

struct Silu {
  static constexpr const char* kName = "silu";
  static constexpr bool kOnlySelects = false;

  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Value(Math, Real z, Real /*alpha*/) {
    return Math::Divide(z, 1 + Math::Exp(-z));
  }
  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Gradient(Math, Real z, Real dy, Real /*alpha*/) {
    const Real sigmoid = Math::Divide(1, 1 + Math::Exp(-z));
    const Real through = dy * sigmoid;
    if constexpr (Math::kFuses) {
      return std::fma(through, std::fma(-z, sigmoid, z), through);
    } else {
      return through * (1 + z * (1 - sigmoid));
    }
  }
};

// Calls body(function) with the definition of `activation`. Loops go inside `body`, so that the
// choice is made once for many elements.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wswitch"
template <typename Body>
NORMD_HOST_DEVICE void WithActivation(Activation activation, const Body& body) {
  switch (activation) {
    case Activation::kNone:
      return body(Identity());
    case Activation::kRelu:
      return body(Relu());
    case Activation::kLeakyRelu:
      return body(LeakyRelu());
    case Activation::kSilu:
      return body(Silu());
  }
}
#pragma GCC diagnostic pop

NORMD_HOST_DEVICE bool OnlySelects(Activation activation) {
  bool only_selects = false;
  WithActivation(activation, [&](auto function) { only_selects = function.kOnlySelects; });
  return only_selects;
}

// Frozen statistics may lie any distance from the data, and that distance multiplies the
// rounding errors in z and in dscale. Past this many deviations, the gradient is worked out in
// float64.
inline constexpr float kFarDeviations = 4;

NORMD_HOST_DEVICE double Activate(Activation activation, double alpha, double z) {
  WithActivation(activation, [&](auto function) { z = function.Value(ExactMath(), z, alpha); });
  return z;
}

NORMD_HOST_DEVICE double ActivationGradient(Activation activation, double alpha, double z,
                                            double dy) {
  WithActivation(activation,
                 [&](auto function) { dy = function.Gradient(ExactMath(), z, dy, alpha); });
  return dy;
}

}  // namespace normd::internal

#endif  // KERNELS_OP_ACTIVATIONS_H_
