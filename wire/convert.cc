#include "wire/convert.h"

#include <algorithm>
#include <array>
#include <map>

#include "absl/strings/ascii.h"
#include "kernels/op/operands.h"
#include "normd/kernels/status.h"

namespace normd::wire {
namespace {

// Pairs the library's values with the API's by name: Kind::kBatch is NORM_KIND_BATCH. A value that
// the API does not name, such as Activation::kNone, pairs with the API's 0.
template <typename Proto, typename Enum>
class EnumPairs {
 public:
  EnumPairs(absl::string_view prefix, std::span<const Enum> values) {
    for (const Enum value : values) {
      const auto* named = google::protobuf::GetEnumDescriptor<Proto>()->FindValueByName(
          absl::StrCat(prefix, absl::AsciiStrToUpper(Name(value))));
      pairs_.emplace_back(static_cast<Proto>(named == nullptr ? 0 : named->number()), value);
    }
  }

  // `number` must have passed CheckEnum.
  Enum FromProto(int number) const {
    return std::find_if(pairs_.begin(), pairs_.end(),
                        [&](auto pair) { return pair.first == number; })
        ->second;
  }
  Proto ToProto(Enum value) const {
    for (const auto& [proto, own] : pairs_) {
      if (own == value) return proto;
    }
    return Proto{};
  }

 private:
  std::vector<std::pair<Proto, Enum>> pairs_;
};

struct Enums {
  EnumPairs<v1::DataType, DType> dtype{"DATA_TYPE_", kDTypes};
  EnumPairs<v1::NormKind, Kind> kind{"NORM_KIND_", kKinds};
  EnumPairs<v1::Activation, Activation> activation{"ACTIVATION_", kActivations};
  EnumPairs<v1::Output, Operand> output{"OUTPUT_", OutputOperands()};
};

const Enums& Paired() {
  static const auto* const enums = new Enums();
  return *enums;
}

static_assert(v1::DataType_MAX == kDTypes.size() && v1::NormKind_MAX == kKinds.size() &&
                  v1::Activation_ARRAYSIZE == kActivations.size(),
              "each of the API's values needs one of the library's");

template <typename Enum>
absl::Status CheckEnum(absl::string_view field, int value, bool required = false) {
  const google::protobuf::EnumDescriptor* type = google::protobuf::GetEnumDescriptor<Enum>();
  if (value >= (required ? 1 : 0) && value < type->value_count()) return absl::OkStatus();
  std::string names;
  for (int i = 1; i < type->value_count(); ++i)
    absl::StrAppend(&names, i > 1 ? ", " : "", type->value(i)->name());
  return Invalid(field, " is ", value == 0 ? "unset" : absl::StrCat(value), "; expected one of ",
                 names);
}

}  // namespace

absl::StatusOr<Descriptor> FromProto(const v1::NormDescriptor& proto) {
  NORMD_RETURN_IF_ERROR(CheckEnum<v1::NormKind>("norm.kind", proto.kind(), true));
  NORMD_RETURN_IF_ERROR(CheckEnum<v1::Layout>("norm.layout", proto.layout()));
  NORMD_RETURN_IF_ERROR(CheckEnum<v1::Mode>("norm.mode", proto.mode()));
  NORMD_RETURN_IF_ERROR(CheckEnum<v1::Activation>("norm.activation", proto.activation()));
  NORMD_RETURN_IF_ERROR(CheckEnum<v1::DataType>("norm.output_dtype", proto.output_dtype()));
  Descriptor norm{.kind = Paired().kind.FromProto(proto.kind()),
                  .groups = proto.groups(),
                  .axes = {proto.axes().begin(), proto.axes().end()},
                  .biased_running_variance = proto.biased_running_variance(),
                  .activation = Paired().activation.FromProto(proto.activation()),
                  .scale_offset = proto.scale_offset()};
  if (proto.layout() == v1::LAYOUT_CHANNELS_LAST) norm.layout = Layout::kChannelsLast;
  if (proto.mode() != v1::MODE_UNSPECIFIED)
    norm.mode = proto.mode() == v1::MODE_TRAINING ? Mode::kTraining : Mode::kInference;
  if (proto.output_dtype() != v1::DATA_TYPE_UNSPECIFIED)
    norm.output_dtype = Paired().dtype.FromProto(proto.output_dtype());
  if (proto.has_epsilon()) norm.epsilon = proto.epsilon();
  if (proto.has_momentum()) norm.momentum = proto.momentum();
  if (proto.has_activation_alpha()) norm.activation_alpha = proto.activation_alpha();
  if (proto.has_output_quant_scale()) norm.output_quant_scale = proto.output_quant_scale();
  return norm;
}

v1::NormDescriptor ToProto(const Descriptor& norm) {
  v1::NormDescriptor proto;
  proto.set_kind(Paired().kind.ToProto(norm.kind));
  proto.set_layout(norm.layout == Layout::kChannelsLast ? v1::LAYOUT_CHANNELS_LAST
                                                        : v1::LAYOUT_CHANNELS_FIRST);
  proto.set_groups(norm.groups);
  proto.mutable_axes()->Add(norm.axes.begin(), norm.axes.end());
  proto.set_epsilon(norm.epsilon);
  proto.set_momentum(norm.momentum);
  proto.set_scale_offset(norm.scale_offset);
  proto.set_biased_running_variance(norm.biased_running_variance);
  proto.set_activation(Paired().activation.ToProto(norm.activation));
  if (norm.mode)
    proto.set_mode(norm.mode == Mode::kTraining ? v1::MODE_TRAINING : v1::MODE_INFERENCE);
  if (norm.activation_alpha) proto.set_activation_alpha(*norm.activation_alpha);
  if (norm.output_dtype) proto.set_output_dtype(ToProto(*norm.output_dtype));
  if (norm.output_quant_scale) proto.set_output_quant_scale(*norm.output_quant_scale);
  return proto;
}

absl::StatusOr<TensorSpec> FromProto(const v1::Tensor& tensor, absl::string_view name) {
  TensorSpec spec{.shape = {tensor.shape().begin(), tensor.shape().end()},
                  .strides = {tensor.strides().begin(), tensor.strides().end()},
                  .quant_scale = tensor.quant_scale()};
  if (!v1::DataType_IsValid(tensor.dtype()))
    return CheckEnum<v1::DataType>(absl::StrCat(name, ".dtype"), tensor.dtype());
  if (tensor.dtype() != v1::DATA_TYPE_UNSPECIFIED)
    spec.dtype = Paired().dtype.FromProto(tensor.dtype());
  return spec;
}

v1::DataType ToProto(DType dtype) { return Paired().dtype.ToProto(dtype); }

void Describe(const TensorSpec& spec, v1::Tensor& tensor) {
  tensor.set_dtype(ToProto(spec.dtype));
  tensor.mutable_shape()->Assign(spec.shape.begin(), spec.shape.end());
  tensor.mutable_strides()->Assign(spec.strides.begin(), spec.strides.end());
  tensor.set_quant_scale(spec.quant_scale);
}

absl::StatusOr<Operand> OutputFromProto(int output, absl::string_view field) {
  NORMD_RETURN_IF_ERROR(CheckEnum<v1::Output>(field, output, true));
  return Paired().output.FromProto(output);
}

v1::Output ToProto(Operand output) { return Paired().output.ToProto(output); }

const google::protobuf::FieldDescriptor* FindField(const google::protobuf::Message& message,
                                                   Operand operand) {
  // Looking a field up by name would take a tenth of a small call.
  using Fields = std::array<const google::protobuf::FieldDescriptor*, kNumOperands>;
  thread_local std::map<const google::protobuf::Descriptor*, Fields> known;
  const google::protobuf::Descriptor* type = message.GetDescriptor();
  const auto [fields, fresh] = known.try_emplace(type);
  for (const Operand other : fresh ? AllOperands() : std::span<const Operand>()) {
    const auto* field = type->FindFieldByName(Name(other));
    if (field != nullptr && field->message_type() == v1::Tensor::descriptor())
      fields->second[other] = field;
  }
  return fields->second[operand];
}

const v1::Tensor* FindTensor(const google::protobuf::Message& message, Operand operand) {
  const auto* field = FindField(message, operand);
  if (field == nullptr || !message.GetReflection()->HasField(message, field)) return nullptr;
  return static_cast<const v1::Tensor*>(&message.GetReflection()->GetMessage(message, field));
}

v1::Tensor* AddTensor(google::protobuf::Message& message, Operand operand) {
  const auto* field = FindField(message, operand);
  return field == nullptr
             ? nullptr
             : static_cast<v1::Tensor*>(message.GetReflection()->MutableMessage(&message, field));
}

FieldNames FieldsToApply(const google::protobuf::Message& request, const v1::NormDescriptor& norm,
                         bool has_lengths) {
  FieldNames names;
  for (const Operand operand : internal::kConfirmedSet) {
    if (operand == kLengths ? has_lengths : FindTensor(request, operand) != nullptr)
      names.emplace_back(Name(operand));
  }
  if (norm.scale_offset() != 0) names.emplace_back("scale_offset");
  return names;
}

absl::Status CheckApplied(const FieldNames& sent,
                          const google::protobuf::RepeatedPtrField<std::string>& applied) {
  for (const std::string& name : sent) {
    if (std::find(applied.begin(), applied.end(), name) != applied.end()) continue;
    return absl::UnimplementedError(absl::StrCat(
        "the server did not apply ", name, ", so its answer is wrong; expected a newer server"));
  }
  return absl::OkStatus();
}

}  // namespace normd::wire
