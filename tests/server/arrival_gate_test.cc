#include "server/rpc/arrival_gate.h"

#include <gtest/gtest.h>

namespace normd::test {
namespace {

struct RecordingReader : rpc::ArrivalGate::Reader {
  void OnSlot() override { events += "slot "; }
  void OnRefused(const absl::Status& /*cause*/, bool had_slot) override {
    events += had_slot ? "ended " : "busy ";
  }
  bool paused() const override { return is_paused; }
  bool is_paused = false;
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
    gate_.emplace(options, kMessageBytes, share, [this] { return now_; });
    Enter(callers);
  }

  void Enter(const std::string& callers, size_t chunk_bytes = 0) {
    for (const char caller : callers)
      gate_->Enter(readers_.emplace_back(new RecordingReader), From(caller), chunk_bytes);
  }

  // What has happened to each reader since the last time.
  std::string After(double seconds) {
    now_ += FromSeconds(seconds);
    if (seconds > 0) gate_->Tick();
    std::string all;
    for (const auto& reader : readers_) all += std::exchange(reader->events, "") + "|";
    return all;
  }

  static constexpr size_t kMessageBytes = 1000;

  Time now_;
  std::optional<rpc::ArrivalGate> gate_;
  std::vector<std::shared_ptr<RecordingReader>> readers_;
};

TEST_F(ArrivalGateTest, SlotsAreCappedInAllAndForEachConnection) {
  Open({.slots = 3, .slots_per_caller = 2}, "aaabbc");
  EXPECT_EQ(After(0), "slot |slot ||slot |||");
  EXPECT_TRUE(gate_->Withdraw(readers_[5].get()));
  EXPECT_FALSE(gate_->Withdraw(readers_[0].get()));
  gate_->Leave(readers_[3].get());
  EXPECT_EQ(After(0), "||||slot ||");
  gate_->Leave(readers_[0].get());
  EXPECT_EQ(After(0), "||slot ||||");
}

TEST_F(ArrivalGateTest, ASlowRequestGivesUpItsSlotAndOnlyAPausedOneIsEnded) {
  Open({.slots = 1}, "aaab");
  EXPECT_EQ(After(0.9), "slot ||||");
  EXPECT_EQ(After(0.1), "|slot |||");
  EXPECT_EQ(After(30), "||||");
  readers_[0]->is_paused = readers_[1]->is_paused = true;
  EXPECT_EQ(After(0.1), "|ended ||slot |");
}

TEST_F(ArrivalGateTest, ChunksTakeBytesAndNoSlots) {
  Open({.slots = 4}, "");
  Enter("aaaa", 900);
  Enter("A", 1000);
  Enter("abcd");
  EXPECT_EQ(After(0), "slot |slot |slot ||slot |slot |slot |slot |slot |");
  readers_[1]->is_paused = true;
  EXPECT_EQ(After(0.1), "|ended ||||||||");
  gate_->Leave(readers_[4].get());
  EXPECT_EQ(After(0), "|||slot ||||||");
  readers_[0]->is_paused = true;
  EXPECT_EQ(After(0.1), "|||||||||");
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
  Open({.slots = 8, .max_waiting = 4}, "abcdefgAB", 0.5);
  EXPECT_EQ(After(0), "slot |slot |slot |slot |||busy |slot |slot |");
}

TEST_F(ArrivalGateTest, WhileIdentitiesCompeteARequestKeepsItsSlotForAMoment) {
  Open({.slots = 2}, "abcA", 0.5);
  EXPECT_EQ(After(0), "slot |||slot |");
  EXPECT_TRUE(gate_->KeepUntilAnswered(readers_[0].get()));
  EXPECT_EQ(After(0.09), "||||");
  EXPECT_EQ(After(0.02), "|slot |||");
  EXPECT_FALSE(gate_->KeepUntilAnswered(readers_[1].get()));
}

TEST_F(ArrivalGateTest, NoSlotIsKeptWithoutAShareOrARival) {
  Open({.slots = 2}, "aA");
  EXPECT_FALSE(gate_->KeepUntilAnswered(readers_[0].get()));
  Open({.slots = 2}, "ab", 0.5);
  EXPECT_FALSE(gate_->KeepUntilAnswered(readers_[2].get()));
}

}  // namespace
}  // namespace normd::test
