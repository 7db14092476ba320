// Resident tensors and regions, through the engine.

#include <filesystem>
#include <fstream>

#include "tests/server/engine_fixture.h"
#include "tests/support/scratch.h"

namespace normd::test {
namespace {

using absl::StatusCode;
using engine::Binding;
using engine::HandleRef;
using engine::RegionRef;
using std::chrono::seconds;

class StoreTest : public EngineFixture {
 protected:
  StoreTest() { options_.store.shared_memory_prefix = scratch_.Path("normd-"); }

  store::Residents& residents() { return engine_->storage().residents(); }

  absl::StatusOr<std::string> Upload(const HostTensor& tensor, double ttl = 0,
                                     const std::string& device = "") {
    NORMD_ASSIGN_OR_RETURN(
        auto draft,
        residents().Begin("", tensor.spec, **engine_->storage().FindDevice(device, ""), ttl));
    NORMD_RETURN_IF_ERROR(residents().Allocate(draft));
    tensor.bytes.copy(draft.tensor.memory.get(), tensor.bytes.size());
    return residents().Publish("", std::move(draft));
  }

  HostTensor Download(const std::string& handle) {
    const store::Resident tensor = residents().Read({*residents().Find("", handle, "")})[0];
    return {tensor.spec, std::string(tensor.memory.get(), tensor.spec.Bytes())};
  }

  absl::Status Register(const std::string& name, const std::string& file,
                        const std::string& owner = "", int64_t offset = 0, int64_t size = 0) {
    return engine_->storage()
        .regions()
        .Register(owner, {name, file, {}, offset, size}, **engine_->storage().FindDevice("", ""))
        .status();
  }

  // Region "r" holds x, and has as much room again.
  void ShareX(const Example& example) {
    const std::string& x = example.inputs.at(kX).bytes;
    scratch_.Write("normd-a", x + std::string(x.size(), 0));
    ASSERT_OK(Register("r", "normd-a"));
  }

  Scratch scratch_;
};

TEST_F(StoreTest, AHandleLivesWhileItIsUsedAndWhileACallHasIt) {
  Start();
  const Example example = Sized(1200);
  const Tensors expected = Submit(example).outputs();
  const std::vector<Binding> held = {{kX, HandleRef{*Upload(example.inputs.at(kX), 10)}}};
  for (int i = 0; i < 3; ++i) {
    Advance(seconds(9));
    EXPECT_OK(CheckSameBits(expected, SubmitBound(example, held).outputs()));
  }
  turnstile_.Close();
  const Call running = SubmitBound(example, held);
  Advance(seconds(10));
  EXPECT_THAT(SubmitBound(example, held).status(), FailsWith(StatusCode::kNotFound, "x.handle"));
  EXPECT_EQ(residents().bytes(), 1200);
  turnstile_.Open();
  EXPECT_OK(CheckSameBits(expected, running.outputs()));
  EXPECT_EQ(residents().bytes() + residents().handles(), 0);
}

TEST_F(StoreTest, HandlesRegionsAndSyncGroupsBelongToTheirOwner) {
  Start();
  const Example example = Sized(1200);
  ShareX(example);
  const std::string handle = *Upload(example.inputs.at(kX));
  EXPECT_EQ(SubmitBound(example, {{kX, HandleRef{handle}}}, "other").status().code(),
            StatusCode::kNotFound);
  EXPECT_EQ(residents().Delete("other", handle).code(), StatusCode::kNotFound);
  EXPECT_EQ(SubmitBound(example, {{kX, RegionRef{"r"}}}, "other").status().code(),
            StatusCode::kNotFound);
  EXPECT_THAT(Register("r", "normd-a", "other"),
              FailsWith(StatusCode::kPermissionDenied, "another identity"));
  const std::array ranks = {Submit(example, engine::Rank{"net", 0, 0, 2, "a"}),
                            Submit(example, engine::Rank{"net", 0, 1, 2, "b"})};
  Advance(options_.sync_timeout);
  for (const Call& rank : ranks) EXPECT_EQ(rank.status().code(), StatusCode::kDeadlineExceeded);
}

TEST_F(StoreTest, RunningStatisticsThatWereUpdatedOutliveTheDefaultTimeToLive) {
  Start();
  Example example = MakeExample(Kind::kBatch, Layout::kChannelsFirst, DType::kFloat32, {2, 1},
                                [](int64_t i) { return 7 + 2 * i; });
  example.spec.norm.mode = Mode::kTraining;
  for (const Operand running : {kRunningMean, kRunningVariance})
    example.Set(running, {DType::kFloat32, {1}}, [](int64_t) { return 0; });
  const std::string mean = *Upload(example.inputs.at(kRunningMean));
  const std::string variance_for_ten_seconds = *Upload(example.inputs.at(kRunningMean), 10);
  EXPECT_OK(SubmitBound(example, {{kRunningMean, HandleRef{mean}},
                                  {kRunningVariance, HandleRef{variance_for_ten_seconds}}})
                .status());
  for (int i = 0; i < 2; ++i) {
    Advance(2 * options_.store.handle_ttl);
    EXPECT_NEAR(Download(mean).Get(0), 0.8, 1e-6);
  }
  EXPECT_TRUE(residents().Find("", variance_for_ten_seconds, "handle").status().code() ==
              StatusCode::kNotFound);
}

TEST_F(StoreTest, NoUpdateOfRunningStatisticsIsLost) {
  options_.small_streams = 3;
  Start();
  Example example = MakeExample(Kind::kBatch, Layout::kChannelsFirst, DType::kFloat32, {2, 1},
                                [](int64_t i) { return 7 + 2 * i; });
  example.spec.norm.mode = Mode::kTraining;
  example.spec.norm.momentum = 0.01;
  example.spec.outputs = {kY};
  for (const Operand running : {kRunningMean, kRunningVariance})
    example.Set(running, {DType::kFloat32, {1}}, [](int64_t) { return 0; });
  const std::string mean = *Upload(example.inputs.at(kRunningMean));
  const std::string variance = *Upload(example.inputs.at(kRunningMean));
  const std::vector<Binding> held = {{kRunningMean, HandleRef{mean}},
                                     {kRunningVariance, HandleRef{variance}}};
  turnstile_.Close();
  std::vector<Call> calls(51);
  for (Call& call : calls) call = SubmitBound(example, held);
  engine_->Cancel(calls[20].ticket);
  Advance(seconds(0));
  EXPECT_EQ(calls[20].status().code(), StatusCode::kCancelled);
  turnstile_.Open();
  for (const Call& call : calls) call.reply.wait();
  EXPECT_NEAR(Download(mean).Get(0), 8 * (1 - std::pow(0.99, 50)), 1e-4);
  EXPECT_NEAR(Download(variance).Get(0), 2 * (1 - std::pow(0.99, 50)), 1e-4);
  EXPECT_EQ(residents().bytes(), 8);

  EXPECT_THAT(SubmitBound(example, {held[0], {kRunningVariance, HandleRef{mean}}}).status(),
              FailsWith(StatusCode::kInvalidArgument, "one handle"));
  const std::string half = *Upload(HostTensor::Make({DType::kFloat16, {1}}, Noise(1)));
  EXPECT_THAT(SubmitBound(example, {{kRunningMean, HandleRef{half}}}).status(),
              FailsWith(StatusCode::kInvalidArgument, "must be dense float32"));
}

class RunningHandlesTest : public StoreTest {
 protected:
  std::string NewMean() {
    return *Upload(HostTensor::Make({DType::kFloat32, {1}}, [](int64_t) { return 0; }));
  }

  // The batch's mean is 8 × `step`, and it has half the weight.
  Call Step(int rank, uint64_t step, const std::string& mean) {
    Example example = MakeExample(Kind::kBatch, Layout::kChannelsFirst, DType::kFloat32, {2, 1},
                                  [&](int64_t) { return 8 * step; });
    example.spec.norm.mode = Mode::kTraining;
    example.spec.norm.momentum = 0.5;
    for (const Operand running : {kRunningMean, kRunningVariance})
      example.Set(running, {DType::kFloat32, {1}}, [](int64_t) { return 0; });
    example.inputs.erase(kRunningMean);
    return Send(example, {.sync = engine::Rank{"net", step, rank, 2},
                          .bindings = {{kRunningMean, HandleRef{mean}}}});
  }
};

TEST_F(RunningHandlesTest, RanksApplyTheirStepsInOneOrderHoweverTheyArrive) {
  options_.large_streams = 2;
  Start();
  std::array<std::pair<int, int>, 4> arrivals = {{{0, 1}, {0, 2}, {1, 1}, {1, 2}}};
  do {
    const std::array means = {NewMean(), NewMean()};
    std::vector<Call> calls;
    calls.reserve(arrivals.size());
    for (const auto& [rank, step] : arrivals) calls.push_back(Step(rank, step, means[rank]));
    for (const Call& call : calls) EXPECT_OK(call.status());
    for (const std::string& mean : means)
      EXPECT_EQ(Download(mean).Get(0), arrivals[0].second == 1 ? 10 : 8);
  } while (std::ranges::next_permutation(arrivals).found);
}

TEST_F(RunningHandlesTest, RanksThatShareAHandleAreRefused) {
  Start();
  const std::string mean = NewMean();
  const Call first = Step(0, 1, mean);
  EXPECT_THAT(Step(1, 1, mean).status(),
              FailsWith(StatusCode::kInvalidArgument, "another rank updates the same handle"));
  Advance(seconds(0));
  EXPECT_EQ(first.status().code(), StatusCode::kAborted);
  const std::array calls = {Step(0, 2, mean), Step(1, 2, NewMean())};
  EXPECT_OK(calls[0].status());
  EXPECT_EQ(Download(mean).Get(0), 8);
}

TEST_F(StoreTest, EachDeviceHasItsOwnResidentQuota) {
  options_.store.max_resident_bytes = 1200;
  Start(2);
  const HostTensor x = Sized(1200).inputs.at(kX);
  EXPECT_OK(Upload(x).status());
  EXPECT_THAT(Upload(x).status(),
              FailsWith(StatusCode::kResourceExhausted, "--max-resident-bytes"));
  EXPECT_OK(Upload(x, 0, "fake1").status());
}

TEST_F(StoreTest, OnlyTheCallersOwnChangeToARegionPinsItAgain) {
  Start();
  ShareX(Sized(1200000));
  const auto call = [&](int64_t bytes) {
    // A file's time of change moves in steps of a few milliseconds.
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    EXPECT_OK(
        SubmitBound(Sized(bytes), {{kX, RegionRef{"r"}}, {kY, RegionRef{"r", 1200000}}}).status());
  };
  const int before = faults_.pins;
  for (const int64_t bytes : {1200, 1200000, 1200, 1200000}) call(bytes);
  EXPECT_EQ(faults_.pins, before);
  call(1200);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  scratch_.Write("normd-a", std::string(2400000, 0));
  call(1200);
  call(1200000);
  EXPECT_EQ(faults_.pins, before + 1);
}

TEST_F(StoreTest, ACallGoesToItsHandlesDevice) {
  Start(2);
  const Example example = Sized(1200).Affine({3});
  const Binding x{kX, HandleRef{*Upload(example.inputs.at(kX), 0, "fake1")}};
  EXPECT_EQ(SubmitBound(example, {x}).timing().device, "fake1");
  EXPECT_THAT(
      SubmitBound(example, {x, {kScale, HandleRef{*Upload(example.inputs.at(kScale))}}}).status(),
      FailsWith(StatusCode::kInvalidArgument, "scale is on fake0; expected fake1"));
  EXPECT_THAT(SubmitBound(Sized(2400), {x}).status(),
              FailsWith(StatusCode::kInvalidArgument, "x.handle holds 1200 bytes"));
}

TEST_F(StoreTest, AFailedAllocationFailsItsCallAlone) {
  Start();
  faults_.allocations = true;
  EXPECT_THAT(SubmitBound(Sized(1200), {{kY, engine::Keep{}}}).status(),
              FailsWith(StatusCode::kResourceExhausted, "injected"));
  EXPECT_OK(Submit(Sized(1200)).status());
  EXPECT_EQ(residents().bytes() + residents().handles(), 0);
}

TEST_F(StoreTest, EachLimitJustUnderAndJustOver) {
  options_.store = {
      2, 2400, seconds(60), 2, 4000, seconds(60), options_.store.shared_memory_prefix};
  Start();
  const auto bytes = [](int64_t count) {
    return HostTensor::Make({DType::kInt8, {count}, {}, 1}, Noise(1));
  };
  const auto over = [](const char* flag) {
    return FailsWith(StatusCode::kResourceExhausted, flag);
  };
  EXPECT_THAT(Upload(bytes(1), 60.1).status(),
              FailsWith(StatusCode::kInvalidArgument, "--handle-ttl"));
  EXPECT_OK(Upload(bytes(1200), 60).status());
  EXPECT_THAT(Upload(bytes(1201)).status(), over("--max-resident-bytes"));
  EXPECT_OK(Upload(bytes(1200)).status());
  EXPECT_THAT(Upload(bytes(0)).status(), over("--max-handles"));
  scratch_.Write("normd-a", std::string(3000, 0));
  EXPECT_OK(Register("a", "normd-a"));
  EXPECT_THAT(Register("b", "normd-a", "", 1999), over("--max-region-bytes"));
  EXPECT_OK(Register("b", "normd-a", "", 2000));
  EXPECT_THAT(Register("c", "normd-a"), over("--max-regions"));
  Advance(seconds(59));
  EXPECT_EQ(engine_->storage().regions().count() + residents().handles(), 4);
  Advance(seconds(1));
  EXPECT_EQ(engine_->storage().regions().count() + residents().handles(), 0);
}

TEST_F(StoreTest, OnlyFilesUnderThePrefixRegister) {
  Start();
  scratch_.Write("secret", "0123456789");
  scratch_.Write("normd-a", "0123456789");
  std::filesystem::create_symlink(scratch_.Path("secret"), scratch_.Path("normd-soft"));
  std::filesystem::create_hard_link(scratch_.Path("secret"), scratch_.Path("normd-hard"));
  std::filesystem::create_directory(scratch_.Path("normd-folder"));
  mkfifo(scratch_.Path("normd-pipe").c_str(), 0600);
  for (const std::string& name : std::vector<std::string>{
           "secret", "", "normd-folder/../secret", scratch_.Path("normd-a"), "normd-soft",
           "normd-hard", "normd-folder", "normd-pipe", std::string("normd-a\0b", 9)}) {
    EXPECT_EQ(Register("r", name).code(), StatusCode::kPermissionDenied) << name;
  }
  EXPECT_EQ(Register("r", "normd-absent").code(), StatusCode::kNotFound);
  for (const auto& [offset, size] :
       {std::pair<int64_t, int64_t>{-1, 1}, {10, 0}, {1, 10}, {1, INT64_MAX}, {0, -1}})
    EXPECT_THAT(Register("r", "normd-a", "", offset, size),
                FailsWith(StatusCode::kInvalidArgument, "the 10 bytes"));
  EXPECT_OK(Register("r", "/normd-a", "", 1, 9));
  EXPECT_EQ(Register("r", "normd-a").code(), StatusCode::kAlreadyExists);
}

TEST_F(StoreTest, EveryRangeIsChecked) {
  Start();
  const Example example = Sized(1200);
  ShareX(example);
  const auto refusal = [&](const std::vector<Binding>& bindings) {
    return std::string(SubmitBound(example, bindings).status().message());
  };
  using testing::HasSubstr;
  EXPECT_EQ(refusal({{kX, RegionRef{"r"}}, {kY, RegionRef{"r", 1200}}}), "");
  EXPECT_THAT(refusal({{kY, RegionRef{"r", 1204}}}),
              HasSubstr("y takes 1200 bytes from offset 1204"));
  EXPECT_THAT(refusal({{kX, RegionRef{"r", -4}}}), HasSubstr("x has offset -4"));
  EXPECT_THAT(refusal({{kX, RegionRef{"r", INT64_MAX}}}), HasSubstr("has 2400 bytes"));
  EXPECT_THAT(refusal({{kX, RegionRef{"r", 2}}}), HasSubstr("multiple of 4"));
  EXPECT_THAT(refusal({{kY, RegionRef{"r"}}, {kSavedMeanOut, RegionRef{"r", 1196}}}),
              HasSubstr("overlaps"));
  EXPECT_THAT(refusal({{kY, RegionRef{"r"}}, {kY, engine::Keep{}}}), HasSubstr("two placements"));
  EXPECT_THAT(refusal({{kDx, RegionRef{"r"}}}), HasSubstr("does not give"));
  EXPECT_EQ(refusal({{kX, RegionRef{"r"}}, {kY, RegionRef{"r"}}}), "");
  EXPECT_EQ(scratch_.Read("normd-a").substr(0, 1200), Submit(example).outputs()[kY].bytes);
}

TEST_F(StoreTest, ACallSurvivesItsRegionBeingUnregisteredOrShrunk) {
  Start();
  int batches = 0;
  for (const int64_t bytes : {1200, 1200000}) {
    const Example example = Sized(bytes);
    const std::vector<Binding> shared = {{kX, RegionRef{"r"}}, {kY, RegionRef{"r", bytes}}};
    const auto midway = [&](const auto& act) {
      turnstile_.Close();
      const Call call = SubmitBound(example, shared);
      turnstile_.Await(++batches);
      act();
      turnstile_.Open();
      return call.status();
    };
    ShareX(example);
    const auto shrunk = FailsWith(StatusCode::kFailedPrecondition, "has shrunk");
    EXPECT_THAT(midway([&] { std::filesystem::resize_file(scratch_.Path("normd-a"), 100); }),
                shrunk);
    EXPECT_THAT(SubmitBound(example, shared).status(), shrunk);
    EXPECT_EQ(scratch_.Read("normd-a").size(), 100);
    scratch_.Write("normd-a", example.inputs.at(kX).bytes + std::string(bytes, 0));
    EXPECT_OK(midway([&] { EXPECT_OK(engine_->storage().regions().Unregister("", "r")); }));
    EXPECT_EQ(scratch_.Read("normd-a").substr(bytes), Submit(example).outputs()[kY].bytes);
    ++batches;
  }
}

}  // namespace
}  // namespace normd::test
