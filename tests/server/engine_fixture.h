// An engine on the real CPU back end, behind a device and a clock that a test
// controls. Nothing here sleeps.

#ifndef TESTS_SERVER_ENGINE_FIXTURE_H_
#define TESTS_SERVER_ENGINE_FIXTURE_H_

#include <future>

#include "normd/kernels/status.h"
#include "server/engine/engine.h"
#include "tests/server/fake_device.h"
#include "tests/support/backends.h"
#include "tests/support/random_example.h"

namespace normd::test {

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
        if (out.data != nullptr)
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
      devices[i] =
          std::make_unique<FakeDevice>("fake" + std::to_string(i), pool_bytes, turnstile_, faults_);
    engine_ = *engine::Engine::Create(std::move(devices), options_);
  }

  Call Submit(const Example& example, std::optional<engine::Rank> rank = {},
              engine::Time deadline = engine::Time::max()) {
    return Send(example, {.sync = std::move(rank), .deadline = deadline});
  }

  Call SubmitBound(Example example, const std::vector<engine::Binding>& bindings,
                   const std::string& owner = "") {
    for (const engine::Binding& binding : bindings) example.inputs.erase(binding.operand);
    return Send(example, {.bindings = bindings, .caller = {owner}});
  }

  Call Send(const Example& example, engine::Request request) {
    const auto inputs = std::make_shared<Tensors>(example.inputs);
    request.spec = example.spec;
    request.lease = inputs;
    for (const auto& [operand, tensor] : *inputs) {
      const std::string_view bytes = tensor.bytes;
      request.payloads[operand] = {bytes.substr(0, bytes.size() / 3),
                                   bytes.substr(bytes.size() / 3)};
    }
    const auto promise = std::make_shared<std::promise<absl::StatusOr<engine::Reply>>>();
    Call call{promise->get_future()};
    call.ticket = engine_->Submit(std::move(request),
                                  [promise](auto reply) { promise->set_value(std::move(reply)); });
    while (engine_->planning() > 0) std::this_thread::yield();
    return call;
  }

  void Advance(engine::Duration by) {
    now_ = now_.load() + by;
    engine_->Watch();
    engine_->Tick();
  }

  // A float32 batch norm with three channels.
  static Example Sized(int64_t bytes) {
    return MakeExample(Kind::kBatch, Layout::kChannelsFirst, DType::kFloat32, {1, 3, bytes / 12},
                       Noise(bytes));
  }

  std::atomic<engine::Time> now_ = engine::Time() + std::chrono::hours(1);
  Turnstile turnstile_;
  Faults faults_;
  engine::Options options_;
  std::unique_ptr<engine::Engine> engine_;
};

}  // namespace normd::test

#endif  // TESTS_SERVER_ENGINE_FIXTURE_H_
