#include "kernels/cpu/copy.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace normd::internal {
namespace {

template <typename Bits>
void ExpectTransposed(int64_t rows, int64_t columns) {
  // The gaps after the rows show a write that strays.
  const int64_t from_pitch = columns + 3;
  const int64_t to_pitch = rows + 5;
  std::mt19937_64 random(rows * 1000 + columns);
  std::vector<Bits> from(rows * from_pitch), to(columns * to_pitch), expected = to;
  for (Bits& bits : from) bits = static_cast<Bits>(random());
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column)
      expected[column * to_pitch + row] = from[row * from_pitch + column];
  }
  const std::atomic<bool> stop = false;
  const Copy copy{kX, 0, sizeof(Bits), {{rows, from_pitch, 1}, {columns, 1, to_pitch}}};
  RunCopy(copy, from.data(), to.data(), {2, &stop});
  EXPECT_EQ(to, expected) << rows << " by " << columns << " of " << sizeof(Bits) << " bytes";
}

TEST(CopyTest, TransposesElementsOfAnySizeAcrossTheEdgesOfTiles) {
  for (const int64_t rows : {2, 15, 16, 17, 64, 65, 150}) {
    for (const int64_t columns : {3, 16, 31, 64, 129}) {
      ExpectTransposed<uint8_t>(rows, columns);
      ExpectTransposed<uint16_t>(rows, columns);
      ExpectTransposed<uint32_t>(rows, columns);
      ExpectTransposed<uint64_t>(rows, columns);
    }
  }
}

}  // namespace
}  // namespace normd::internal
