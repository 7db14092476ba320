// Jobs whose inputs arrive in chunks, on a device with memory of its own.

#include "server/engine/chunk_receiver.h"

#include "tests/server/engine_fixture.h"

namespace normd::test {
namespace {

class ChunkReceiverTest : public EngineFixture {
 protected:
  using ChunkReceiverPtr = std::shared_ptr<engine::ChunkReceiver>;

  struct Chunked {
    Call call;
    std::future<ChunkReceiverPtr> room;
  };

  // Only x follows in chunks.
  Chunked Begin(Example example, std::optional<engine::Rank> rank = {}) {
    example.inputs.erase(kX);
    const auto room = std::make_shared<std::promise<ChunkReceiverPtr>>();
    std::future<ChunkReceiverPtr> future = room->get_future();
    return {Send(example,
                 {.sync = std::move(rank),
                  .on_room =
                      [room](ChunkReceiverPtr receiver) { room->set_value(std::move(receiver)); }}),
            std::move(future)};
  }

  static absl::Status Write(const ChunkReceiverPtr& receiver, const Example& example, size_t offset,
                            size_t bytes = std::string::npos) {
    return receiver->Write(kX, static_cast<int64_t>(offset),
                           {std::string_view(example.inputs.at(kX).bytes).substr(offset, bytes)});
  }
};

TEST_F(ChunkReceiverTest, ChunksFromManyThreadsInAnyOrderGiveTheSameBits) {
  Start();
  const Example example = Sized(1'200'000);
  Chunked chunked = Begin(example);
  {
    const ChunkReceiverPtr receiver = chunked.room.get();
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int thread = 0; thread < 4; ++thread) {
      threads.emplace_back([&, thread] {
        for (int chunk = 119 - thread; chunk >= 0; chunk -= 4)
          EXPECT_OK(Write(receiver, example, chunk * size_t{10'001}, 10'001));
      });
    }
  }
  EXPECT_OK(CheckSameBits(chunked.call.outputs(), Submit(example).outputs()));
}

TEST_F(ChunkReceiverTest, AChunkGoesToTheDeviceAtOnceAndHoldsTheMemoryUntilItIsThere) {
  Start();
  const Example example = Sized(12'000);
  Chunked chunked = Begin(example);
  ChunkReceiverPtr receiver = chunked.room.get();
  turnstile_.Close();
  const int before = turnstile_.arrived();
  ASSERT_OK(Write(receiver, example, 0, 4000));
  turnstile_.Await(before + 1);
  receiver.reset();
  EXPECT_FALSE(chunked.call.ended());
  turnstile_.Open();
  EXPECT_THAT(chunked.call.status(),
              FailsWith(absl::StatusCode::kInvalidArgument,
                        "the chunks of x hold 4000 bytes; its shape needs 12000"));
  EXPECT_EQ(engine_->inflight().used(), 0);
  EXPECT_EQ(engine_->pool_bytes()[""], 0);
}

TEST_F(ChunkReceiverTest, AJobThatWaitsForChunksHoldsNoStreamAndCountsInTheBudgets) {
  Start();
  const Example example = Sized(1'200'000);
  Chunked chunked = Begin(example);
  ChunkReceiverPtr receiver = chunked.room.get();
  EXPECT_GT(engine_->queued().used(), 1'200'000);
  EXPECT_GT(engine_->inflight().used(), 2'400'000);
  EXPECT_OK(Submit(example).status());
  Advance(std::chrono::seconds(3));
  ASSERT_OK(Write(receiver, example, 0));
  receiver.reset();
  ASSERT_OK(chunked.call.status());
  EXPECT_EQ(chunked.call.timing().chunks, std::chrono::seconds(3));
  EXPECT_EQ(chunked.call.timing().queue, std::chrono::seconds(0));
}

TEST_F(ChunkReceiverTest, TheLimitOnAMessageDoesNotApplyButTheOthersDo) {
  options_.max_message_bytes = 4096;
  options_.max_output_bytes = 20 << 20;
  Start(1, 32 << 20);
  EXPECT_THAT(Begin(Sized(24 << 20)).call.status(),
              FailsWith(absl::StatusCode::kResourceExhausted, "--max-output-bytes"));
  EXPECT_THAT(Begin(Sized(18 << 20)).call.status(),
              FailsWith(absl::StatusCode::kResourceExhausted, "--device-memory"));
  const Example example = Sized(3 << 20);
  Chunked chunked = Begin(example);
  ASSERT_OK(Write(chunked.room.get(), example, 0));
  EXPECT_OK(chunked.call.status());
}

TEST_F(ChunkReceiverTest, ARankMayComeInChunks) {
  Start();
  const Example example = Sized(12'000);
  const auto rank = [](uint64_t sequence, int number) {
    return engine::Rank{"net", sequence, number, 2};
  };
  const Call expected = Submit(example, rank(1, 0));
  ASSERT_OK(Submit(example, rank(1, 1)).status());
  Chunked chunked = Begin(example, rank(2, 0));
  const Call other = Submit(example, rank(2, 1));
  ASSERT_OK(Write(chunked.room.get(), example, 0));
  EXPECT_OK(CheckSameBits(chunked.call.outputs(), expected.outputs()));

  const Call abandoned = Submit(example, rank(3, 1));
  Begin(example, rank(3, 0)).room.get()->Fail(absl::CancelledError("cut"));
  EXPECT_THAT(abandoned.status().message(), testing::HasSubstr("rank 0 dropped out"));
}

}  // namespace
}  // namespace normd::test
