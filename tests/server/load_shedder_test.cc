#include "server/rpc/load_shedder.h"

#include <gtest/gtest.h>

#include <deque>
#include <random>

namespace normd::test {
namespace {

// One queue in front of one stream, in steps of a millisecond. Late calls run until they are late.
class LoadShedderTest : public testing::Test {
 protected:
  static constexpr int kServiceSteps = 10;
  static constexpr int kSteps = 30'000;

  struct Flow {
    std::string identity;
    double load;  // 1 is the capacity.
    int allowed_steps;
    int refused = 0;
    double goodput = 0;
  };

  static void Run(const std::vector<Flow*>& flows) {
    struct Open {
      Flow* flow;
      rpc::LoadShedder::Ticket ticket;
      Time deadline;
      int steps_left = kServiceSteps;
    };
    rpc::LoadShedder shedder;
    std::deque<Open> queue;
    std::mt19937 random(1);
    for (int step = 0; step < kSteps; ++step) {
      const Time now = Time() + std::chrono::milliseconds(step);
      for (Flow* flow : flows) {
        if (!std::bernoulli_distribution(flow->load / kServiceSteps)(random)) continue;
        const Time deadline = now + std::chrono::milliseconds(flow->allowed_steps);
        const auto ticket = shedder.Admit(flow->identity, now, deadline);
        flow->refused += ticket.ok() ? 0 : 1;
        if (ticket.ok()) queue.push_back({flow, *ticket, deadline});
      }
      if (!queue.empty()) --queue.front().steps_left;
      std::erase_if(queue, [&](const Open& call) {
        const bool done = call.steps_left == 0;
        if (!done && now < call.deadline) return false;
        call.flow->goodput += done ? 1.0 * kServiceSteps / kSteps : 0;
        shedder.Finish(call.ticket,
                       done ? absl::StatusCode::kOk : absl::StatusCode::kDeadlineExceeded, now);
        return true;
      });
    }
  }
};

TEST_F(LoadShedderTest, OverloadLeavesTheStreamBusyWithCallsThatFinish) {
  for (const double load : {1.2, 2.0, 10.0}) {
    Flow flow{"a", load, 20 * kServiceSteps};
    Run({&flow});
    EXPECT_GT(flow.goodput, 0.93) << load;
  }
}

TEST_F(LoadShedderTest, NothingIsRefusedWithoutOverload) {
  Flow flow{"a", 0.7, 20 * kServiceSteps};
  Run({&flow});
  EXPECT_EQ(flow.refused, 0);
}

TEST_F(LoadShedderTest, HastyCallsHaveNoOthersRefused) {
  Flow hasty{"a", 10, kServiceSteps / 2};
  Flow patient{"a", 0.2, 500 * kServiceSteps};
  Flow other{"b", 0.1, 20 * kServiceSteps};
  Run({&hasty, &patient, &other});
  EXPECT_EQ(patient.refused + other.refused, 0);
  EXPECT_NEAR(patient.goodput + other.goodput, 0.3, 0.03);
}

}  // namespace
}  // namespace normd::test
