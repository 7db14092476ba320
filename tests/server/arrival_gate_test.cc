#include "server/rpc/arrival_gate.h"

#include <gtest/gtest.h>

namespace normd::test {
namespace {

struct RecordingReader : rpc::ArrivalGate::Reader {
  void OnSlot() override { events += "slot "; }
  void OnRefused(const absl::Status& cause, bool /*had_slot*/) override {
    events += absl::IsDeadlineExceeded(cause) ? "timeout " : "busy ";
  }
  std::string events;
};

class ArrivalGateTest : public testing::Test {
 protected:
  // Each letter is a connection. The capitals are those of a second identity.
  static Caller From(char letter) {
    return {letter < 'a' ? "second" : "first", static_cast<uint64_t>(letter)};
  }

  void Open(const rpc::ArrivalGate::Options& options, const std::string& callers,
            double share = 1) {
    gate_.emplace(options, share, [this] { return now_; });
    for (const char caller : callers)
      gate_->Enter(readers_.emplace_back(new RecordingReader), From(caller));
  }

  // What has happened to each reader since the last time.
  std::string After(double seconds) {
    now_ += FromSeconds(seconds);
    if (seconds > 0) gate_->Tick();
    std::string all;
    for (const auto& reader : readers_) all += std::exchange(reader->events, "") + "|";
    return all;
  }

  Time now_;
  std::optional<rpc::ArrivalGate> gate_;
  std::vector<std::shared_ptr<RecordingReader>> readers_;
};

TEST_F(ArrivalGateTest, SlotsAreCappedForEachCallerAndTimeOut) {
  Open({3, 2, FromSeconds(0.5)}, "aaabbc");
  EXPECT_EQ(After(0), "slot |slot ||slot |||");
  EXPECT_TRUE(gate_->Withdraw(readers_[5].get(), From('c')));
  EXPECT_FALSE(gate_->Withdraw(readers_[0].get(), From('a')));
  EXPECT_EQ(After(0.49), "||||||");
  gate_->Leave(readers_[3].get());
  EXPECT_EQ(After(0), "||||slot ||");
  EXPECT_EQ(After(0.02), "timeout |timeout |slot ||||");
}

TEST_F(ArrivalGateTest, StalledCallersGiveWayAndWhoeverHoldsLeastGoesFirst) {
  Open({.slots = 1}, "aaab");
  EXPECT_EQ(After(0.9), "slot ||||");
  EXPECT_EQ(After(0.1), "|||slot |");
  EXPECT_EQ(After(4.9), "||||");
  EXPECT_EQ(After(0.1), "|slot ||busy |");
  gate_->Leave(readers_[1].get());
  EXPECT_EQ(After(30), "||slot ||");
}

TEST_F(ArrivalGateTest, AFullLineShedsFromTheCallerWithTheMost) {
  Open({.slots = 1, .max_waiting = 3}, "aaaaba");
  EXPECT_EQ(After(0), "slot |||busy ||busy |");
}

TEST_F(ArrivalGateTest, AnIdentityThatHoldsNoSlotDoesNotWait) {
  Open({.slots = 2}, "abcdAB");
  EXPECT_EQ(After(0), "slot |slot |||slot ||");
  gate_->Leave(readers_[4].get());
  EXPECT_EQ(After(0), "|||||slot |");
}

TEST_F(ArrivalGateTest, AFullLineShedsFromTheIdentityWithTheMost) {
  Open({.slots = 1, .max_waiting = 5}, "abcdeAAA");
  EXPECT_EQ(After(0), "slot ||||busy |slot |||");
}

TEST_F(ArrivalGateTest, AnIdentityStaysWithinItsShareOfSlotsAndOfTheLine) {
  Open({.slots = 4, .max_waiting = 4}, "abcdeAB", 0.5);
  EXPECT_EQ(After(0), "slot |slot |||busy |slot |slot |");
}

TEST_F(ArrivalGateTest, WhileIdentitiesCompeteACallUsesItsSlotUntilItIsAnswered) {
  Open({.slots = 2}, "abcA", 0.5);
  EXPECT_EQ(After(0), "slot |||slot |");
  const auto read = [&](int index, char letter) {
    const std::optional<uint64_t> awaited = gate_->AwaitAnswer(From(letter));
    gate_->Leave(readers_[index].get());
    return awaited;
  };
  const uint64_t first = read(0, 'a').value_or(0);
  EXPECT_EQ(After(0.05), "||||");
  gate_->Answered(From('a'), first);
  EXPECT_EQ(After(0), "|slot |||");

  // An answer that is long in coming holds up nobody, and the other identity has gone quiet.
  EXPECT_TRUE(read(1, 'b'));
  EXPECT_EQ(After(0.09), "||||");
  EXPECT_EQ(After(0.02), "||slot ||");
  EXPECT_FALSE(read(2, 'c'));
}

TEST_F(ArrivalGateTest, AnAnswerIsNotAwaitedWithoutAShareOrARival) {
  Open({.slots = 2}, "aA");
  EXPECT_FALSE(gate_->AwaitAnswer(From('a')));
  Open({.slots = 2}, "ab", 0.5);
  EXPECT_FALSE(gate_->AwaitAnswer(From('a')));
}

}  // namespace
}  // namespace normd::test
