#include <gtest/gtest.h>

#include <random>

#include "server/device/device.h"

namespace normd::test {
namespace {

TEST(PoolTest, BlocksNeverOverlapAndFreeSpaceJoinsUpAgain) {
  const std::shared_ptr<device::Pool> pool = (*device::OpenCpu({1 << 16}))->host_pool;
  std::mt19937 random(1);
  std::vector<std::pair<device::Block, size_t>> held(12);
  int refused = 0;
  for (int step = 0; step < 5000; ++step) {
    const size_t slot = random() % held.size();
    auto& [block, size] = held[slot];
    if (block) {
      ASSERT_EQ(std::string_view(block.get(), size), std::string(size, static_cast<char>(slot)));
    }
    size = random() % 12000;
    block = pool->TryAllocate(size);
    refused += block ? 0 : 1;
    if (block) std::fill_n(block.get(), size, static_cast<char>(slot));
  }
  EXPECT_GT(refused, 0);
  held.clear();
  EXPECT_TRUE(pool->TryAllocate({1 << 15, (1 << 15) + 1}).empty());
  EXPECT_EQ(pool->used(), 0);
  EXPECT_NE(pool->TryAllocate(1 << 16), nullptr);
}

}  // namespace
}  // namespace normd::test
