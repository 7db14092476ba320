#include "server/rpc/arrival_gate.h"

#include <gtest/gtest.h>

namespace normd::test {
namespace {

struct RecordingGuest : rpc::ArrivalGate::Guest {
  void OnSlot() override { events += "slot "; }
  void OnTimeout() override { events += "timeout "; }
  std::string events;
};

TEST(ArrivalGateTest, SlotsAreCappedForEachCallerAndTimeOut) {
  engine::Time now;
  rpc::ArrivalGate gate({3, 2, std::chrono::seconds(5)}, [&] { return now; });
  std::vector<std::shared_ptr<RecordingGuest>> guests;
  for (const char* caller : {"a", "a", "a", "b", "b", "c"})
    gate.Enter(guests.emplace_back(new RecordingGuest), caller);
  const auto events = [&] {
    std::string all;
    for (const auto& guest : guests) all += std::exchange(guest->events, "") + "|";
    return all;
  };
  EXPECT_EQ(events(), "slot |slot ||slot |||");
  EXPECT_TRUE(gate.Withdraw(guests[5].get()));
  EXPECT_FALSE(gate.Withdraw(guests[0].get()));
  now += std::chrono::seconds(3);
  gate.Leave(guests[3].get());
  EXPECT_EQ(events(), "||||slot ||");
  now += std::chrono::seconds(3);
  gate.Tick();
  EXPECT_EQ(events(), "timeout |timeout |slot ||||");
}

}  // namespace
}  // namespace normd::test
