#include <filesystem>

#include "server/base/budget.h"
#include "server/base/cores.h"
#include "server/base/fair_queue.h"
#include "tests/support/backends.h"
#include "tests/support/scratch.h"

namespace normd::test {
namespace {

TEST(BudgetTest, AnIdentityHoldsNoMoreThanItsShare) {
  Budget budget("--flag", 10, 0.5);
  std::optional<Charge> held = *budget.Take("a", 5);
  const absl::Status busy = budget.Take("a", 1).status();
  EXPECT_THAT(busy, FailsWith(absl::StatusCode::kResourceExhausted,
                              "--identity-share allows one identity 5 of --flag"));
  EXPECT_TRUE(RetryAfter(busy));
  EXPECT_OK(budget.Take("b", 5).status());
  const absl::Status never = budget.Take("b", 6).status();
  EXPECT_THAT(never, FailsWith(absl::StatusCode::kResourceExhausted, "--identity-share"));
  EXPECT_FALSE(RetryAfter(never));
  held.reset();
  EXPECT_OK(budget.Take("a", 5).status());
  EXPECT_EQ(budget.used(), 0);
}

std::string Drain(FairQueue<char>& queue, int most = 100) {
  std::string order;
  while (!queue.empty() && most-- > 0) order += queue.Pop().value_or('?');
  return order;
}

TEST(FairQueueTest, IdentitiesGetEqualWorkHoweverManyConnectionsTheyHave) {
  FairQueue<char> queue;
  for (uint64_t connection = 0; connection < 3; ++connection)
    queue.Push({"a", connection}, 301, 'a');
  for (int i = 0; i < 7; ++i) queue.Push({"b", 9}, 100, 'b');
  EXPECT_EQ(Drain(queue), "abbbbabbba");
}

TEST(FairQueueTest, AnIdentitysConnectionsTakeTurnsAndEachKeepsItsOrder) {
  FairQueue<char> queue;
  for (const char item : {'1', '2', '3'}) queue.Push({"a", 1}, 10, item);
  for (const char item : {'x', 'y'}) queue.Push({"a", 2}, 10, item);
  EXPECT_EQ(Drain(queue), "1x2y3");
}

TEST(FairQueueTest, NeitherIdleTimeNorNewConnectionsEarnMoreThanATurn) {
  FairQueue<char> queue;
  for (int i = 0; i < 20; ++i) queue.Push({"a", 0}, 10, 'a');
  Drain(queue, 10);
  for (int i = 0; i < 10; ++i) queue.Push({"b", 0}, 10, 'b');
  EXPECT_EQ(Drain(queue, 6), "bababa");

  FairQueue<char> one_identity;
  for (int i = 0; i < 2; ++i) one_identity.Push({"a", 0}, 10, 'o');
  std::string order;
  for (uint64_t connection = 1; connection < 10; ++connection) {
    one_identity.Push({"a", connection}, 10, 'n');
    order += Drain(one_identity, 1);
  }
  EXPECT_EQ(std::ranges::count(order, 'o'), 2) << order;
}

TEST(CpuQuotaTest, TheLeastQuotaAboveTheProcessCounts) {
  const Scratch root;
  for (const char* folder : {"proc/self", "sys/fs/cgroup/pods/one", "sys/fs/cgroup/cpu,cpuacct"})
    std::filesystem::create_directories(root.Path(folder));
  root.Write("proc/self/cgroup", "0::/pods/one\n");
  root.Write("sys/fs/cgroup/pods/one/cpu.max", "max 100000\n");
  EXPECT_EQ(CpuQuota(root.Path("")), std::nullopt);
  root.Write("sys/fs/cgroup/pods/cpu.max", "150000 100000\n");
  root.Write("sys/fs/cgroup/cpu.max", "800000 100000\n");
  EXPECT_EQ(CpuQuota(root.Path("")), 2);

  // A container of version 1 sees its own group at the top of the mount.
  root.Write("proc/self/cgroup", "5:memory:/docker/id\n4:cpu,cpuacct:/docker/id\n");
  root.Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  root.Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(CpuQuota(root.Path("")), std::nullopt);
  root.Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000\n");
  EXPECT_EQ(CpuQuota(root.Path("")), 3);
}

}  // namespace
}  // namespace normd::test
