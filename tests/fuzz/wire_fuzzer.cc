// Any bytes, as a request to any tensor method, to KServe, to a call stream or to a chunked call:
// through the decoder, validation, both planners and the CPU's kernels, and out again. The first
// byte picks the method, and the second how the bytes are cut into slices.

#include <cstdlib>
#include <future>

#include "kernels/cuda/plan/schedule.h"
#include "server/engine/chunk_receiver.h"
#include "server/engine/engine.h"
#include "server/rpc/inference/models.h"

namespace normd {
namespace {

engine::Engine& TheEngine() {
  static const auto engine = [] {
    std::vector<std::unique_ptr<device::Device>> devices;
    devices.push_back(*device::OpenCpu({16 << 20, 0, 1}));
    engine::Options options{.max_message_bytes = 1 << 16, .max_batch_bytes = 1 << 16};
    options.store.max_resident_bytes = 1 << 20;
    options.store.handle_ttl = std::chrono::milliseconds(10);
    return *engine::Engine::Create(std::move(devices), options);
  }();
  return *engine;
}

void Run(rpc::Decoded& decoded) {
  if (const auto problem = Problem::Create(decoded.request.spec); problem.ok()) {
    constexpr cuda::DeviceInfo kH100{132, 233472, 232448, 2048, 50 << 20, 16, true, true};
    if (!internal::MakeSchedule(problem->form(), kH100, std::nullopt)) std::abort();
  }
  // Other ranks will not come.
  if (decoded.request.sync && decoded.request.sync->size > 1) decoded.request.sync->size = 1;
  std::promise<void> answered;
  const std::future<void> answer = answered.get_future();
  TheEngine().Submit(std::move(decoded.request), [&](const absl::StatusOr<engine::Reply>& reply) {
    if (reply.ok()) {
      grpc::Slice whole;
      if (!decoded.encode(*reply, {}).DumpToSingleSlice(&whole).ok()) std::abort();
    } else if (absl::IsInternal(reply.status()) || absl::IsUnavailable(reply.status())) {
      std::abort();
    }
    std::promise<void>(std::move(answered)).set_value();
  });
  answer.wait();
}

constexpr int kInference = 4;
constexpr int kCallStream = 5;
constexpr int kChunkedCall = 6;

// The message's chunk is offered to every input.
void ServeChunked(const grpc::ByteBuffer& message) {
  v1::ChunkedCallRequest request;
  const auto payloads = wire::ParseChunk(message, request);
  if (!payloads.ok()) return;
  rpc::Decoded decoded;
  decoded.request.on_room = [&](const std::shared_ptr<engine::ChunkReceiver>& receiver) {
    for (const Operand input : InputOperands())
      receiver->Write(input, request.offset(), payloads->data).IgnoreError();
  };
  if (rpc::Decode(request, decoded).ok()) Run(decoded);
}

void Serve(int method, const grpc::ByteBuffer& message) {
  if (method == kChunkedCall) return ServeChunked(message);
  if (method == kCallStream) {
    v1::CallStreamRequest request;
    if (!wire::ParseWhole(message, request).ok()) return;
    std::list<rpc::Decoded> calls;
    for (const v1::StreamCall& call : request.calls()) {
      if (!rpc::Decode(call, calls.emplace_back()).ok()) calls.pop_back();
    }
    // As in the server, the calls outlive their message.
    request = {};
    for (rpc::Decoded& call : calls) Run(call);
    return;
  }
  static rpc::inference::Models models;
  rpc::Decoded decoded;
  const absl::Status status = method == kInference
                                  ? rpc::inference::Decode(models, message, decoded)
                                  : rpc::Decode(static_cast<Pass>(method), message, decoded);
  if (status.ok()) Run(decoded);
}

}  // namespace
}  // namespace normd

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size < 3) return 0;
  std::vector<grpc::Slice> slices;
  const size_t step = data[1] + 1;
  for (size_t at = 2; at < size; at += step)
    slices.emplace_back(data + at, std::min(step, size - at));
  normd::Serve(data[0] % (normd::kChunkedCall + 1), {slices.data(), slices.size()});
  normd::TheEngine().Tick();
  return 0;
}
