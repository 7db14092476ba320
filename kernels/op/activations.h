// The one definition of each activation, for the host and the device.
//
// Value(z) is the activation of z, and Gradient(z, dy) is the gradient at its input z. Both are
// written so that NaN passes through. `Math` supplies the arithmetic of a back end, as ExactMath
// below does for the general path. kOnlySelects says that the gradient is always dy or 0, and so
// is exact in any type. kInstructions counts what a GPU thread spends on a value and on a gradient,
// beyond what it would on ReLU.

#ifndef KERNELS_OP_ACTIVATIONS_H_
#define KERNELS_OP_ACTIVATIONS_H_

#include <cmath>
#include <initializer_list>
#include <type_traits>

#include "normd/kernels/types.h"

namespace normd::internal {

struct ExactMath {
  // Whether std::fma is a single instruction.
  static constexpr bool kFuses = false;

  NORMD_HOST_DEVICE static double Exp(double x) { return std::exp(x); }
  NORMD_HOST_DEVICE static double Divide(double a, double b) { return a / b; }
  NORMD_HOST_DEVICE static double PositivePart(double x) { return x < 0 ? 0 : x; }
};

struct Instructions {
  int value;
  int gradient;
};

struct Identity {
  static constexpr Activation kActivation = Activation::kNone;
  static constexpr const char* kName = "none";
  static constexpr Instructions kInstructions = {};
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
  static constexpr Activation kActivation = Activation::kRelu;
  static constexpr const char* kName = "relu";
  static constexpr Instructions kInstructions = {};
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
  static constexpr Activation kActivation = Activation::kLeakyRelu;
  static constexpr const char* kName = "leaky_relu";
  static constexpr Instructions kInstructions = {};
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
  static constexpr Activation kActivation = Activation::kSilu;
  static constexpr const char* kName = "silu";
  static constexpr Instructions kInstructions = {2, 9};
  static constexpr bool kOnlySelects = false;

  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Value(Math, Real z, Real /*alpha*/) {
    if constexpr (requires { Math::Tanh(z); }) {
      const Real half = z / 2;
      return std::fma(half, Math::Tanh(half), half);
    } else {
      return Math::Divide(z, 1 + Math::Exp(-z));
    }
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

// z times the normal distribution's probability of lying below z.
struct Gelu {
  static constexpr Activation kActivation = Activation::kGelu;
  static constexpr const char* kName = "gelu";
  static constexpr Instructions kInstructions = {18, 21};
  static constexpr bool kOnlySelects = false;

  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Value(Math, Real z, Real /*alpha*/) {
    return z * Probability<Math>(z, Density<Math>(z));
  }
  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Gradient(Math, Real z, Real dy, Real /*alpha*/) {
    const Real density = Density<Math>(z);
    return dy * (Probability<Math>(z, density) + z * density);
  }

 private:
  // A fast Exp may stop short of 0, and a huge z would magnify what is left.
  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Density(Real z) {
    const Real density = static_cast<Real>(0.3989422804014327) * Math::Exp(z * z / -2);
    return std::abs(z) < 40 ? density : 0;
  }

  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Probability(Real z, Real density) {
    if constexpr (std::is_same_v<Real, double>) {
      return std::erfc(z * -0.7071067811865476) / 2;
    } else {
      // This is formula 26.2.17 of Abramowitz and Stegun, which is right to within 7.5e-8.
      const Real t = Math::Divide(1, 1 + 0.2316419F * std::abs(z));
      Real series = 1.330274429F;
      for (const Real term : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F})
        series = Math::kFuses ? std::fma(series, t, term) : series * t + term;
      const Real tail = density * t * series;
      return z < 0 ? tail : 1 - tail;
    }
  }
};

// The usual approximation of GELU by tanh, written as a sigmoid.
struct GeluTanh {
  static constexpr Activation kActivation = Activation::kGeluTanh;
  static constexpr const char* kName = "gelu_tanh";
  static constexpr Instructions kInstructions = {10, 19};
  static constexpr bool kOnlySelects = false;

  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Value(Math, Real z, Real /*alpha*/) {
    return z * Gate<Math>(z);
  }
  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Gradient(Math, Real z, Real dy, Real /*alpha*/) {
    const Real gate = Gate<Math>(z);
    // Far out the gate is flat, and the square of z could overflow.
    const Real slope = static_cast<Real>(kLinear) + static_cast<Real>(3 * kCubic) * z * z;
    return dy * (gate + z * (gate * (1 - gate)) * (std::abs(z) < 40 ? slope : 0));
  }

 private:
  static constexpr double kLinear = 1.5957691216057308;  // Twice the root of 2 / pi.
  static constexpr double kCubic = 0.044715 * kLinear;

  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Gate(Real z) {
    const Real cubic = z * (static_cast<Real>(kLinear) + static_cast<Real>(kCubic) * z * z);
    return Math::Divide(1, 1 + Math::Exp(-cubic));
  }
};

struct Relu6 {
  static constexpr Activation kActivation = Activation::kRelu6;
  static constexpr const char* kName = "relu6";
  static constexpr Instructions kInstructions = {2, 1};
  static constexpr bool kOnlySelects = true;

  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Value(Math, Real z, Real /*alpha*/) {
    return z > 6 ? 6 : Math::PositivePart(z);
  }
  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Gradient(Math, Real z, Real dy, Real /*alpha*/) {
    return z <= 0 || z >= 6 ? 0 : dy;
  }
};

struct HardSwish {
  static constexpr Activation kActivation = Activation::kHardSwish;
  static constexpr const char* kName = "hardswish";
  static constexpr Instructions kInstructions = {3, 4};
  static constexpr bool kOnlySelects = false;

  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Value(Math, Real z, Real /*alpha*/) {
    const Real gate = Math::PositivePart((z + 3) * static_cast<Real>(1.0 / 6));
    return z * (gate < 1 ? gate : 1);
  }
  template <typename Math, typename Real>
  NORMD_HOST_DEVICE static Real Gradient(Math, Real z, Real dy, Real /*alpha*/) {
    const Real between = dy * (z * static_cast<Real>(1.0 / 3) + static_cast<Real>(0.5));
    const Real above = z >= 3 ? dy : between;
    return z <= -3 ? 0 : above;
  }
};

// Whether some activation's slope jumps near z, where rounding may then choose either branch.
NORMD_HOST_DEVICE bool IsNearAKink(double z) {
  constexpr double kNear = 1e-3;
  return std::abs(z) < kNear || std::abs(z - 6) < kNear || std::abs(std::abs(z) - 3) < kNear;
}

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
    case Activation::kGelu:
      return body(Gelu());
    case Activation::kGeluTanh:
      return body(GeluTanh());
    case Activation::kRelu6:
      return body(Relu6());
    case Activation::kHardSwish:
      return body(HardSwish());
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
