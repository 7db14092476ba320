// The CPU's vector arithmetic against its scalar definitions.

#include "kernels/cpu/spans.h"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/cpu/instruction_sets.h"
#include "normd/kernels/elements.h"

namespace normd::internal::spans {
namespace {

// A vector of 16, one of 8 and some single elements. Sliding it puts each value through all three.
constexpr int kLength = 27;

template <typename Body>
void ForEachInstructionSet(const Body& body) {
  body(Baseline());
#ifdef __x86_64__
  if (Avx2::IsThere()) body(Avx2());
  if (Avx512::IsThere()) body(Avx512());
#endif
}

TEST(SpansTest, EveryFloat16WidensAlikeAtAnyPlace) {
  ForEachInstructionSet([](auto set) {
    for (int first = 0; first < 1 << 16; ++first) {
      std::array<uint16_t, kLength> halves{};
      std::iota(halves.begin(), halves.end(), static_cast<uint16_t>(first));
      std::array<float, kLength + 1> wide{};
      set.WidenHalves(halves.data(), kLength, wide.data());
      for (int i = 0; i < kLength; ++i) {
        const float expected = Float16ToFloat(halves[i]);
        ASSERT_TRUE(std::isnan(expected)
                        ? std::isnan(wide[i])
                        : std::bit_cast<uint32_t>(wide[i]) == std::bit_cast<uint32_t>(expected))
            << halves[i] << " at " << i;
      }
      ASSERT_EQ(wide[kLength], 0);
    }
  });
}

TEST(SpansTest, FloatsNarrowAlikeAtAnyPlace) {
  ForEachInstructionSet([](auto set) {
    // Steps of half a float16's spacing, so that every other value is a tie.
    for (uint32_t first = 0; first < 1U << 20; first += 3) {
      std::array<float, kLength> values{};
      for (uint32_t i = 0; i < kLength; ++i) values[i] = std::bit_cast<float>((first + i) << 12);
      std::array<uint16_t, kLength + 1> halves{};
      set.NarrowHalves(values.data(), kLength, halves.data());
      for (int i = 0; i < kLength; ++i)
        ASSERT_EQ(halves[i], FloatToFloat16(values[i])) << values[i] << " at " << i;
      ASSERT_EQ(halves[kLength], 0);
    }
  });
}

constexpr float kZero = 0;
constexpr float kOne = 1;
constexpr Coefficients kIdentity{false, false, &kZero, &kOne, &kZero, &kZero, &kOne, &kZero};

TEST(SpansTest, ASpanOfAnyLengthAndTypesWritesItsOwnElementsAlone) {
  constexpr int kMost = 200;
  constexpr std::array kTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt8};
  const auto value = [](int i) { return i % 100 + 1; };
  for (const DType from : kTypes) {
    std::vector<char> x(kMost * sizeof(float));
    for (int i = 0; i < kMost; ++i) StoreElement(x.data(), from, i, value(i));
    for (const DType to : kTypes) {
      for (int n = 0; n < kMost; ++n) {
        std::vector<char> y(x.size());
        Forward(kIdentity, {.x = {x.data(), from}}, n, {y.data(), to});
        for (int i = 0; i < kMost; ++i) {
          ASSERT_EQ(LoadElement(y.data(), to, i), i < n ? value(i) : 0)
              << Name(from) << " to " << Name(to) << ", " << i << " of " << n;
        }
      }
    }
  }
}

TEST(SpansTest, SiluIsWithinAFewUlpOfItsInput) {
  // A whole block and a part of one.
  constexpr int kCount = 64 + kLength;
  for (int first = -100000; first < 100000; first += kCount) {
    std::array<float, kCount> inputs{};
    for (int i = 0; i < kCount; ++i) inputs[i] = static_cast<float>(first + i) / 997;
    std::array<float, kCount> outputs{};
    Forward(kIdentity, {.x = {inputs.data()}, .activation = Activation::kSilu}, kCount,
            {outputs.data()});
    for (int i = 0; i < kCount; ++i) {
      const double z = inputs[i];
      ASSERT_NEAR(outputs[i], z / (1 + std::exp(-z)), std::abs(z) * 0x1p-22) << z;
    }
  }
}

}  // namespace
}  // namespace normd::internal::spans
