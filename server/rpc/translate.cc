#include "server/rpc/translate.h"

#include <cmath>
#include <list>

#include "normd/kernels/elements.h"
#include "normd/kernels/shards.h"
#include "normd/kernels/status.h"
#include "wire/codec.h"
#include "wire/convert.h"
#include "wire/shards.h"

namespace normd::rpc {
namespace {

absl::StatusOr<std::string> PackValues(const v1::Tensor& tensor, const TensorSpec& spec,
                                       const char* name) {
  NORMD_RETURN_IF_ERROR(spec.Validate(name));
  const int64_t needed = spec.Bytes() / SizeOf(spec.dtype);
  if (spec.strides.empty() ? tensor.values_size() != needed : tensor.values_size() < needed) {
    return Invalid(name, ".values holds ", tensor.values_size(), " numbers; shape ",
                   ToString(spec.shape), " needs ",
                   spec.strides.empty() ? "exactly " : "with its strides at least ", needed);
  }
  std::string bytes(spec.Bytes(), 0);
  for (int i = 0; i < needed; ++i) {
    const double value = tensor.values(i);
    if (spec.dtype == DType::kInt8) {
      if (!(value == std::trunc(value) && value >= -128 && value <= 127)) {
        return Invalid(name, ".values holds ", value,
                       "; int8 takes whole numbers from -128 to 127");
      }
      bytes[i] = static_cast<char>(static_cast<int8_t>(value));
      continue;
    }
    StoreElement(bytes.data(), spec.dtype, i, value);
    if (std::isfinite(value) && !std::isfinite(LoadElement(bytes.data(), spec.dtype, i))) {
      return Invalid(name, ".values holds ", value, ", which is past the range of ",
                     Name(spec.dtype));
    }
  }
  return bytes;
}

// Returns whether the tensor came as values.
absl::StatusOr<bool> DecodeInput(const google::protobuf::Message& message, Operand operand,
                                 RequestData& data, engine::Request& request) {
  const v1::Tensor* tensor = wire::FindTensor(message, operand);
  if (tensor == nullptr) return false;
  const char* name = Name(operand);
  engine::Payload& payload = request.payloads[operand];
  payload = std::move(data.payloads.by_field[wire::FindField(message, operand)->number()]);
  if (!tensor->data().empty()) payload = {data.made.emplace_back(tensor->data())};
  const bool typed = tensor->dtype() != v1::DATA_TYPE_UNSPECIFIED;
  const bool held = !tensor->handle().empty();
  if (!held && !tensor->has_region()) {
    if (request.on_room && !typed && tensor->values_size() == 0)
      return Invalid(name, ".dtype is unset; expected the type of its chunks");
    NORMD_ASSIGN_OR_RETURN(request.spec.inputs[operand],
                           DecodeTensor(*tensor, name, payload, data.made));
    return tensor->values_size() > 0 || !typed;
  }
  if (!payload.empty() || tensor->values_size() > 0 || (held && tensor->has_region()))
    return Invalid(name, " has more than one of data, values, handle and region; expected one");
  if (!held && !typed)
    return Invalid(name, ".dtype is unset; expected the type of what its region holds");
  NORMD_ASSIGN_OR_RETURN(request.spec.inputs[operand], wire::FromProto(*tensor, name));
  if (held) {
    request.bindings.push_back({operand, engine::HandleRef{tensor->handle(), typed}});
  } else {
    request.bindings.push_back(
        {operand, engine::RegionRef{tensor->region().name(), tensor->region().offset()}});
  }
  return false;
}

void DecodeLengths(std::span<const int64_t> lengths, std::list<std::string>& made,
                   engine::Request& request) {
  if (lengths.empty()) return;
  request.spec.inputs[kLengths] = {DType::kInt64, {std::ssize(lengths)}};
  request.payloads[kLengths] = {
      made.emplace_back(reinterpret_cast<const char*>(lengths.data()), lengths.size_bytes())};
}

absl::Status DecodePlacement(const v1::Placement& placement, engine::Request& request) {
  NORMD_ASSIGN_OR_RETURN(const Operand operand,
                         wire::OutputFromProto(placement.output(), "placements.output"));
  if (placement.has_keep()) {
    request.bindings.push_back(
        {operand, engine::Keep{placement.keep().ttl_seconds(), placement.keep().device()}});
  } else if (placement.has_region()) {
    request.bindings.push_back(
        {operand, engine::RegionRef{placement.region().name(), placement.region().offset()}});
  } else {
    return Invalid("the placement of ", Name(operand), " is empty; expected keep or region");
  }
  return absl::OkStatus();
}

template <typename Shards>
absl::Status DecodeShards(Operand operand, const Shards& shards, std::list<std::string>& made,
                          engine::Request& request) {
  const std::optional<TensorSpec>& x = request.spec.inputs[kX];
  if (shards.empty() || !x) return absl::OkStatus();
  NORMD_ASSIGN_OR_RETURN(const std::vector<Partial> total,
                         wire::Merge(shards, *x, request.spec.norm));
  request.spec.inputs[operand] = ShardSpec(std::ssize(total));
  request.payloads[operand] = {made.emplace_back(reinterpret_cast<const char*>(total.data()),
                                                 total.size() * sizeof(Partial))};
  return absl::OkStatus();
}

// How a response carries its outputs.
enum class Carriage : uint8_t { kData, kValues, kChunks };

template <typename Message>
grpc::ByteBuffer EncodeAs(const engine::Reply& reply, Carriage carriage,
                          const wire::FieldNames& applied, engine::Duration decode_time) {
  Message message;
  for (const std::string& name : applied) message.add_applied(name);
  v1::Timing& timing = *message.mutable_timing();
  timing.set_device(std::string(reply.timing.device));
  timing.set_batch_size(reply.timing.batch_size);
  timing.set_decode_seconds(Seconds(decode_time));
  timing.set_queue_seconds(Seconds(reply.timing.queue));
  timing.set_gather_seconds(Seconds(reply.timing.gather));
  timing.set_device_seconds(Seconds(reply.timing.run));
  std::vector<wire::LooseTensor> tensors;
  for (const engine::Output& output : reply.outputs) {
    const TensorSpec& spec = output.spec;
    const absl::Span<const Partial> shard(reinterpret_cast<const Partial*>(output.data),
                                          spec.shape[0]);
    if constexpr (requires { message.moments(); }) {
      wire::ToProto(shard, *message.mutable_moments(), reply.shard_extents);
    } else if constexpr (requires { message.gradient_sums(); }) {
      wire::ToProto(shard, *message.mutable_gradient_sums(), reply.shard_extents);
    } else if (output.data == nullptr || carriage == Carriage::kChunks) {
      v1::Tensor& tensor = *wire::AddTensor(message, output.operand);
      wire::Describe(spec, tensor);
      tensor.set_handle(output.handle);
      if (!output.region) continue;
      tensor.mutable_region()->set_name(output.region->name);
      tensor.mutable_region()->set_offset(output.region->offset);
    } else if (carriage == Carriage::kValues) {
      v1::Tensor& tensor = *wire::AddTensor(message, output.operand);
      wire::Describe(spec, tensor);
      const int64_t count = spec.Bytes() / SizeOf(spec.dtype);
      for (int64_t i = 0; i < count; ++i)
        tensor.add_values(LoadElement(output.data, spec.dtype, i));
    } else {
      tensors.push_back(
          {wire::FindField(message, output.operand)->number(), {}, Lend(output, reply.lease)});
      wire::Describe(spec, tensors.back().description);
    }
  }
  return wire::Serialize(message, tensors);
}

template <typename Response, typename Message>
absl::Status DecodeAs(const Message& message, wire::Payloads payloads, Decoded& decoded) {
  engine::Request& request = decoded.request;
  const auto data = std::make_shared<RequestData>(RequestData{std::move(payloads)});
  request.lease = data;
  if constexpr (requires { message.sync(); }) {
    const v1::Sync& sync = message.sync();
    if (message.has_sync())
      request.sync = {sync.group_id(), sync.sequence(), sync.rank(), sync.size()};
    request.spec.output_strides.assign(message.output_strides().begin(),
                                       message.output_strides().end());
    for (const int output : message.outputs()) {
      NORMD_ASSIGN_OR_RETURN(const Operand operand,
                             wire::OutputFromProto(output, "an entry of outputs"));
      request.spec.outputs.push_back(operand);
    }
    for (const v1::Placement& placement : message.placements())
      NORMD_RETURN_IF_ERROR(DecodePlacement(placement, request));
  }
  NORMD_ASSIGN_OR_RETURN(request.spec.norm, wire::FromProto(message.norm()));
  decoded.kind = request.spec.norm.kind;
  Carriage carriage = request.on_room ? Carriage::kChunks : Carriage::kData;
  for (const Operand operand : InputOperands()) {
    if (ShapeOf(operand) == OperandShape::kShard) continue;
    NORMD_ASSIGN_OR_RETURN(const bool listed, DecodeInput(message, operand, *data, request));
    if (operand == kX && listed && !request.on_room) carriage = Carriage::kValues;
  }
  const std::span lengths(message.lengths().data(), message.lengths_size());
  DecodeLengths(lengths, data->made, request);
  if constexpr (requires { message.moments(); }) {
    NORMD_RETURN_IF_ERROR(DecodeShards(kGlobalMoments, message.moments(), data->made, request));
  }
  if constexpr (requires { message.gradient_sums(); }) {
    NORMD_RETURN_IF_ERROR(DecodeShards(kGlobalSums, message.gradient_sums(), data->made, request));
  }
  request.leased_bytes = data->bytes();
  if (carriage == Carriage::kValues) request.encoded_element_bytes = sizeof(double);
  decoded.encode = [carriage, applied = wire::FieldsToApply(message)](const engine::Reply& reply,
                                                                      Duration decode_time) {
    return EncodeAs<Response>(reply, carriage, applied, decode_time);
  };
  return absl::OkStatus();
}

template <typename Request, typename Response>
absl::Status DecodeBytes(const grpc::ByteBuffer& buffer, Decoded& decoded) {
  Request message;
  NORMD_ASSIGN_OR_RETURN(wire::Payloads payloads, wire::Parse(buffer, message));
  return DecodeAs<Response>(message, std::move(payloads), decoded);
}

}  // namespace

absl::Status Decode(Pass pass, const grpc::ByteBuffer& message, Decoded& decoded) {
  constexpr std::array kDecoders = {
      DecodeBytes<v1::ForwardRequest, v1::ForwardResponse>,
      DecodeBytes<v1::BackwardRequest, v1::BackwardResponse>,
      DecodeBytes<v1::ComputeMomentsRequest, v1::ComputeMomentsResponse>,
      DecodeBytes<v1::ComputeGradientSumsRequest, v1::ComputeGradientSumsResponse>};
  decoded.request.spec.pass = pass;
  return kDecoders[static_cast<size_t>(pass)](message, decoded);
}

absl::Status Decode(const v1::StreamCall& call, Decoded& decoded) {
  if (!(call.timeout_seconds() >= 0))
    return Invalid("timeout_seconds is ", call.timeout_seconds(), "; expected at least 0");
  decoded.request.spec.pass = call.has_backward() ? Pass::kBackward : Pass::kForward;
  if (call.has_forward()) return DecodeAs<v1::ForwardResponse>(call.forward(), {}, decoded);
  if (call.has_backward()) return DecodeAs<v1::BackwardResponse>(call.backward(), {}, decoded);
  return Invalid("the call has no request; expected forward or backward");
}

std::optional<Pass> PassOf(const v1::ChunkedCallRequest& message) {
  if (message.has_forward()) return Pass::kForward;
  if (message.has_backward()) return Pass::kBackward;
  if (message.has_compute_moments()) return Pass::kMoments;
  if (message.has_compute_gradient_sums()) return Pass::kGradientSums;
  return std::nullopt;
}

absl::Status Decode(const v1::ChunkedCallRequest& message, Decoded& decoded) {
  const std::optional<Pass> pass = PassOf(message);
  if (!pass) return Invalid("the first message has no request; expected one, or join");
  decoded.request.spec.pass = *pass;
  if (*pass == Pass::kForward) return DecodeAs<v1::ForwardResponse>(message.forward(), {}, decoded);
  if (*pass == Pass::kBackward)
    return DecodeAs<v1::BackwardResponse>(message.backward(), {}, decoded);
  if (*pass == Pass::kMoments)
    return DecodeAs<v1::ComputeMomentsResponse>(message.compute_moments(), {}, decoded);
  return DecodeAs<v1::ComputeGradientSumsResponse>(message.compute_gradient_sums(), {}, decoded);
}

size_t RequestData::bytes() const {
  size_t total = 0;
  for (const grpc::Slice& slice : payloads.slices) total += slice.size();
  for (const std::string& one : made) total += one.size();
  return total;
}

absl::StatusOr<TensorSpec> DecodeTensor(const v1::Tensor& tensor, const char* name,
                                        engine::Payload& payload, std::list<std::string>& made) {
  NORMD_ASSIGN_OR_RETURN(TensorSpec spec, wire::FromProto(tensor, name));
  const bool typed = tensor.dtype() != v1::DATA_TYPE_UNSPECIFIED;
  if (!payload.empty() && tensor.values_size() > 0)
    return Invalid(name, " has both data and values; expected one");
  if (!payload.empty() && !typed)
    return Invalid(name, ".dtype is unset; expected the type of ", name, ".data");
  if (tensor.values_size() > 0 || !typed) {
    NORMD_ASSIGN_OR_RETURN(std::string bytes, PackValues(tensor, spec, name));
    payload = {made.emplace_back(std::move(bytes))};
  }
  return spec;
}

grpc::Slice Lend(const engine::Output& output, const std::shared_ptr<const void>& lease) {
  return wire::Lend({output.data, static_cast<size_t>(output.spec.Bytes())}, lease);
}

}  // namespace normd::rpc
