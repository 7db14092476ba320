#include "normd/client/messages.h"

#include "client/cpp/connection.h"
#include "normd/kernels/status.h"
#include "wire/convert.h"

namespace normd::client {
namespace {

void Append(const grpc::ByteBuffer& buffer, std::vector<grpc::Slice>& slices) {
  std::vector<grpc::Slice> more;
  if (buffer.Dump(&more).ok()) slices.insert(slices.end(), more.begin(), more.end());
}

template <typename Message>
std::shared_ptr<const Request::Encoding> Encode(Message message) {
  auto encoding = std::make_shared<Request::Encoding>(
      Request::Encoding{Message::descriptor(), IsStateful(message)});
  encoding->to_apply = wire::FieldsToApply(message);
  std::vector<wire::LooseTensor> tensors;
  for (const Operand operand : InputOperands()) {
    const v1::Tensor* sent = wire::FindTensor(message, operand);
    if (sent == nullptr || sent->data().empty()) continue;
    v1::Tensor& tensor = *wire::AddTensor(message, operand);
    const auto data = std::make_shared<const std::string>(std::move(*tensor.mutable_data()));
    tensor.clear_data();
    const grpc::Slice& slice = encoding->data[Name(operand)] = wire::Lend(*data, data);
    tensors.push_back({wire::FindField(message, operand)->number(), {}, slice});
  }
  Append(wire::Serialize(message, tensors), encoding->slices);
  encoding->head = std::make_shared<const Message>(std::move(message));
  return encoding;
}

}  // namespace

bool IsStateful(const google::protobuf::Message& request) {
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  request.GetReflection()->ListFields(request, &fields);
  return std::any_of(fields.begin(), fields.end(), [&](const auto* field) {
    if (field->message_type() != v1::Tensor::descriptor())
      return field->name() == "sync" || field->name() == "placements";
    const auto& tensor =
        static_cast<const v1::Tensor&>(request.GetReflection()->GetMessage(request, field));
    return !tensor.handle().empty() || tensor.has_region();
  });
}

Request::Request(v1::ForwardRequest message) : encoding_(Encode(std::move(message))) {}
Request::Request(v1::BackwardRequest message) : encoding_(Encode(std::move(message))) {}

// A field that comes again is merged into its first occurrence.
absl::Status Request::Lend(std::string_view tensor, std::string_view data,
                           std::shared_ptr<const void> owner) {
  const auto* field = encoding_->type->FindFieldByName(std::string(tensor));
  if (field == nullptr || field->message_type() != v1::Tensor::descriptor())
    return Invalid(encoding_->type->name(), " has no tensor named ", std::string(tensor));
  auto longer = std::make_shared<Encoding>(*encoding_);
  const grpc::Slice& slice = longer->data[std::string(tensor)] = wire::Lend(data, std::move(owner));
  Append(wire::Serialize(v1::ForwardRequest(), {{field->number(), {}, slice}}), longer->slices);
  encoding_ = std::move(longer);
  return absl::OkStatus();
}

const v1::Timing& Reply::timing() const { return *parsed_->timing; }

const v1::Tensor* Reply::Find(v1::Output output) const {
  const auto operand = wire::OutputFromProto(output, "output");
  return operand.ok() ? wire::FindTensor(*parsed_->message, *operand) : nullptr;
}

std::vector<std::string_view> Reply::Data(v1::Output output) const {
  const v1::Tensor* tensor = Find(output);
  if (tensor == nullptr) return {};
  const auto& views = parsed_->payloads.by_field;
  const auto found =
      views.find(wire::FindField(*parsed_->message, *wire::OutputFromProto(output, ""))->number());
  return found != views.end() ? found->second : std::vector<std::string_view>{tensor->data()};
}

absl::Status Reply::CopyTo(v1::Output output, void* to, size_t bytes) const {
  if (Find(output) == nullptr) return Invalid("the call gave no ", v1::Output_Name(output));
  const std::vector<std::string_view> pieces = Data(output);
  size_t size = 0;
  for (const std::string_view piece : pieces) size += piece.size();
  if (size != bytes)
    return Invalid(v1::Output_Name(output), " has ", size, " bytes of data; the buffer has ",
                   bytes);
  char* next = static_cast<char*>(to);
  for (const std::string_view piece : pieces) next += piece.copy(next, piece.size());
  return absl::OkStatus();
}

}  // namespace normd::client
