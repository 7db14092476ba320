// The CPU's vector arithmetic against its scalar definitions.

#include "kernels/cpu/spans.h"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "normd/kernels/elements.h"

namespace normd::internal::spans {
namespace {

// A vector of 16, one of 8 and some single elements. Sliding it puts each value through all three.
constexpr int kLength = 27;

TEST(SpansTest, EveryFloat16WidensAlikeAtAnyPlace) {
  for (int first = 0; first < 1 << 16; ++first) {
    std::array<uint16_t, kLength> halves{};
    std::iota(halves.begin(), halves.end(), static_cast<uint16_t>(first));
    std::array<float, kLength + 1> wide{};
    Widen(halves.data(), DType::kFloat16, 0, kLength, wide.data());
    for (int i = 0; i < kLength; ++i) {
      const float expected = Float16ToFloat(halves[i]);
      ASSERT_TRUE(std::isnan(expected)
                      ? std::isnan(wide[i])
                      : std::bit_cast<uint32_t>(wide[i]) == std::bit_cast<uint32_t>(expected))
          << halves[i] << " at " << i;
    }
    ASSERT_EQ(wide[kLength], 0);
  }
}

TEST(SpansTest, FloatsNarrowAlikeAtAnyPlace) {
  // Steps of half a float16's spacing, so that every other value is a tie.
  for (uint32_t first = 0; first < 1U << 20; first += 3) {
    std::array<float, kLength> values{};
    for (uint32_t i = 0; i < kLength; ++i) values[i] = std::bit_cast<float>((first + i) << 12);
    std::array<uint16_t, kLength + 1> halves{};
    Narrow(values.data(), kLength, 1, halves.data(), DType::kFloat16, 0);
    for (int i = 0; i < kLength; ++i)
      ASSERT_EQ(halves[i], FloatToFloat16(values[i])) << values[i] << " at " << i;
    ASSERT_EQ(halves[kLength], 0);
  }
}

TEST(SpansTest, SiluIsWithinAFewUlpOfItsInput) {
  for (int first = -100000; first < 100000; first += kLength) {
    std::array<float, kLength> inputs{};
    for (int i = 0; i < kLength; ++i) inputs[i] = static_cast<float>(first + i) / 997;
    std::array<float, kLength> outputs = inputs;
    Activate(Activation::kSilu, 0, kLength, outputs.data());
    for (int i = 0; i < kLength; ++i) {
      const double z = inputs[i];
      ASSERT_NEAR(outputs[i], z / (1 + std::exp(-z)), std::abs(z) * 0x1p-22) << z;
    }
  }
}

}  // namespace
}  // namespace normd::internal::spans
