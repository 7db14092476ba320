#include "client/load/sender.h"

#include <algorithm>

#include "normd/kernels/status.h"
#include "wire/convert.h"

namespace normd::load {
namespace {

Operand FullOutput(const Message& message) { return message.index() == 0 ? kY : kDx; }
size_t Padded(size_t bytes) { return (bytes / 256 + 1) * 256; }

}  // namespace

absl::StatusOr<Prepared> Prepared::Create(const Item& item, int variant, bool verify) {
  Prepared prepared{&item};
  const auto message = std::make_shared<Message>(item.message);
  std::visit(
      [&](auto& request) {
        std::string& x = *request.mutable_x()->mutable_data();
        prepared.x_bytes = std::ssize(x);
        if (x.size() > 8U * variant) std::rotate(x.begin(), x.begin() + 8 * variant, x.end());
      },
      *message);
  if (verify && item.expected == absl::StatusCode::kOk) {
    NORMD_ASSIGN_OR_RETURN(prepared.verifier, Verifier::Create(*message));
  }
  prepared.message = message;
  if (item.transport <= Transport::kStream)
    prepared.inline_request =
        std::visit([](auto& request) { return client::Request(std::move(request)); }, *message);
  return prepared;
}

absl::StatusOr<std::unique_ptr<Sender>> Sender::Create(const client::Client& client,
                                                       const Prepared& prepared,
                                                       const std::string& shared_memory_prefix) {
  std::unique_ptr<Sender> sender(new Sender(client, prepared));
  sender->request_ = prepared.inline_request;
  if (sender->request_) return sender;
  NORMD_RETURN_IF_ERROR(
      std::visit([&](const auto& message) { return sender->Attach(message, shared_memory_prefix); },
                 *prepared.message));
  return sender;
}

Sender::~Sender() {
  for (const std::string& handle : handles_) client_.Delete(handle).IgnoreError();
}

template <typename Request>
absl::Status Sender::Attach(Request message, const std::string& prefix) {
  NORMD_ASSIGN_OR_RETURN(const Problem problem, ProblemOf(*prepared_.message));
  const Operand out = FullOutput(*prepared_.message);
  out_bytes_ = problem.spec(out).Bytes();
  size_t end = Padded(out_bytes_);
  std::vector<std::pair<v1::Tensor*, size_t>> inputs;
  for (const Operand operand : {kX, kDy, kResidual}) {
    if (!problem.has(operand)) continue;
    v1::Tensor* tensor = wire::AddTensor(message, operand);
    inputs.emplace_back(tensor, std::exchange(end, end + Padded(tensor->data().size())));
  }
  v1::Placement& placement = *message.add_placements();
  placement.set_output(wire::ToProto(out));
  if (prepared_.item->transport == Transport::kHandle) {
    placement.mutable_keep();
  } else {
    NORMD_ASSIGN_OR_RETURN(region_,
                           Region::Create(client_, prepared_.item->transport, prefix, end));
    placement.mutable_region()->set_name(region_->name());
  }
  for (const auto& [tensor, offset] : inputs) {
    if (region_) {
      NORMD_RETURN_IF_ERROR(region_->Write(offset, tensor->data()));
      tensor->mutable_region()->set_name(region_->name());
      tensor->mutable_region()->set_offset(static_cast<int64_t>(offset));
    } else {
      NORMD_ASSIGN_OR_RETURN(const v1::Tensor held, client_.Upload(*tensor, tensor->data()));
      tensor->set_handle(handles_.emplace_back(held.handle()));
    }
    tensor->clear_data();
  }
  request_.emplace(std::move(message));
  return absl::OkStatus();
}

absl::Status Sender::Finish(const v1::Tensor* description, Outputs outputs, Outcome& outcome) {
  const bool kept = description != nullptr && !description->handle().empty();
  absl::StatusOr<v1::Tensor> downloaded = v1::Tensor();
  if (kept) {
    if (prepared_.verifier) downloaded = client_.Download(description->handle());
    NORMD_RETURN_IF_ERROR(client_.Delete(description->handle()));
    NORMD_RETURN_IF_ERROR(downloaded.status());
  }
  if (!prepared_.verifier) return absl::OkStatus();
  const Operand out = FullOutput(*prepared_.message);
  if (kept) outputs[out] = {downloaded->data()};
  if (region_) {
    NORMD_ASSIGN_OR_RETURN(const std::string_view bytes, region_->Read(0, out_bytes_));
    outputs[out] = {bytes};
  }
  outcome.wrong = !prepared_.verifier->Check(outputs);
  // Or the next call would pass without writing anything.
  return region_ ? region_->Clear(0, out_bytes_) : absl::OkStatus();
}

Outcome Sender::Judge(const absl::StatusOr<client::Reply>& reply) {
  if (!reply.ok()) return {reply.status()};
  Outcome outcome{.timing = reply->timing()};
  Outputs outputs;
  for (const Operand operand : OutputOperands()) {
    if (!prepared_.verifier) break;
    const v1::Output output = wire::ToProto(operand);
    if (reply->Find(output) != nullptr) outputs[operand] = reply->Data(output);
  }
  outcome.status = Finish(reply->Find(wire::ToProto(FullOutput(*prepared_.message))),
                          std::move(outputs), outcome);
  return outcome;
}

Outcome Sender::Judge(const v1::StreamResult& result) {
  if (result.code() != 0) return {{static_cast<absl::StatusCode>(result.code()), result.message()}};
  Outcome outcome{.timing = result.has_forward() ? result.forward().timing()
                                                 : result.backward().timing()};
  Outputs outputs;
  for (const Operand operand : OutputOperands()) {
    if (!prepared_.verifier) break;
    const v1::Tensor* tensor = result.has_forward() ? wire::FindTensor(result.forward(), operand)
                                                    : wire::FindTensor(result.backward(), operand);
    if (tensor != nullptr) outputs[operand] = {tensor->data()};
  }
  outcome.status = Finish(nullptr, std::move(outputs), outcome);
  return outcome;
}

}  // namespace normd::load
