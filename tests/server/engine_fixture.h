// An engine on the real CPU back end, behind a device and a clock that a test
// controls. Nothing here sleeps.

#ifndef TESTS_SERVER_ENGINE_FIXTURE_H_
#define TESTS_SERVER_ENGINE_FIXTURE_H_

#include <future>
#include <mutex>

#include "server/engine/engine.h"
#include "tests/support/backends.h"

namespace normd::test {

// Holds batches at the start of Run until it is opened.
class Turnstile {
 public:
  void Close() { Set(false, absl::OkStatus()); }
  // Batches then fail with `result`, unless it is OK.
  void Open(const absl::Status& result = absl::OkStatus()) { Set(true, result); }

  absl::Status Pass() {
    std::unique_lock lock(mutex_);
    ++arrived_;
    changed_.notify_all();
    changed_.wait(lock, [&] { return open_; });
    return result_;
  }

  // Waits until this many batches have come, in all.
  void Await(int batches) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return arrived_ >= batches; });
  }

 private:
  void Set(bool open, const absl::Status& result) {
    const std::lock_guard lock(mutex_);
    open_ = open;
    result_ = result;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  bool open_ = true;
  int arrived_ = 0;
  absl::Status result_;
};

// Like a GPU, it has memory of its own, which only the batch's copies reach.
class FakeDevice : public device::Device {
 public:
  FakeDevice(const std::string& label, size_t bytes, Turnstile& turnstile)
      : cpu_(*device::OpenCpu({bytes, 0, 1})), turnstile_(turnstile) {
    name = label;
    host_pool = (*device::OpenCpu({bytes, 0, 1}))->host_pool;
    device_pool = cpu_->host_pool;
  }

  absl::StatusOr<std::unique_ptr<device::Kernel>> Plan(const Problem& problem) const override {
    return cpu_->Plan(problem);
  }

  absl::StatusOr<std::unique_ptr<device::Stream>> NewStream(bool urgent) override {
    return std::make_unique<Stream>(*cpu_->NewStream(urgent), turnstile_);
  }

 private:
  struct Stream : device::Stream {
    Stream(std::unique_ptr<device::Stream> inner, Turnstile& gate)
        : cpu(std::move(inner)), turnstile(gate) {}

    absl::Status Run(const device::Batch& batch) override {
      absl::Status status = turnstile.Pass();
      std::copy_n(batch.in.host, batch.in.bytes, batch.in.device);
      for (const device::Mirror& gaps : batch.zeroed) std::fill_n(gaps.device, gaps.bytes, 0);
      status.Update(cpu->Run(batch));
      for (const device::Mirror& out : batch.out) std::copy_n(out.device, out.bytes, out.host);
      return status;
    }

    std::unique_ptr<device::Stream> cpu;
    Turnstile& turnstile;
  };

  std::unique_ptr<device::Device> cpu_;
  Turnstile& turnstile_;
};

class EngineFixture : public testing::Test {
 protected:
  struct Call {
    std::shared_future<absl::StatusOr<engine::Reply>> reply;
    engine::Engine::Ticket ticket;

    bool ended() const {
      return reply.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    }
    absl::Status status() const { return reply.get().status(); }
    const engine::Timing& timing() const { return reply.get()->timing; }
    Tensors outputs() const {
      EXPECT_OK(status());
      Tensors tensors;
      for (const engine::Output& out :
           status().ok() ? reply.get()->outputs : std::vector<engine::Output>()) {
        tensors[out.operand] = {out.spec, std::string(out.data, out.spec.Bytes())};
      }
      return tensors;
    }
  };

  EngineFixture() {
    options_.small_streams = options_.large_streams = 1;
    options_.max_batch_bytes = 1 << 20;
    options_.clock = [this] { return now_.load(); };
  }

  void TearDown() override {
    turnstile_.Open();
    engine_.reset();
  }

  void Start(int count = 1, size_t pool_bytes = 64 << 20) {
    std::vector<std::unique_ptr<device::Device>> devices(count);
    for (int i = 0; i < count; ++i)
      devices[i] = std::make_unique<FakeDevice>("fake" + std::to_string(i), pool_bytes, turnstile_);
    engine_ = *engine::Engine::Create(std::move(devices), options_);
  }

  Call Submit(const Example& example, std::optional<engine::Rank> rank = {},
              engine::Time deadline = engine::Time::max()) {
    const auto inputs = std::make_shared<Tensors>(example.inputs);
    engine::Request request{
        .spec = example.spec, .lease = inputs, .sync = std::move(rank), .deadline = deadline};
    for (const auto& [operand, tensor] : *inputs) {
      const std::string_view bytes = tensor.bytes;
      request.payloads[operand] = {bytes.substr(0, bytes.size() / 3),
                                   bytes.substr(bytes.size() / 3)};
    }
    const auto promise = std::make_shared<std::promise<absl::StatusOr<engine::Reply>>>();
    Call call{promise->get_future()};
    call.ticket = engine_->Submit(std::move(request),
                                  [promise](auto reply) { promise->set_value(std::move(reply)); });
    return call;
  }

  void Advance(engine::Duration by) {
    now_ = now_.load() + by;
    engine_->Tick();
  }

  // A float32 batch norm with three channels.
  static Example Sized(int64_t bytes) {
    return MakeExample(Kind::kBatch, Layout::kChannelsFirst, DType::kFloat32, {1, 3, bytes / 12},
                       Noise(bytes));
  }

  std::atomic<engine::Time> now_ = engine::Time() + std::chrono::hours(1);
  Turnstile turnstile_;
  engine::Options options_;
  std::unique_ptr<engine::Engine> engine_;
};

}  // namespace normd::test

#endif  // TESTS_SERVER_ENGINE_FIXTURE_H_
