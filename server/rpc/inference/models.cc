#include "server/rpc/inference/models.h"

#include "absl/strings/ascii.h"
#include "server/base/quote.h"

namespace normd::rpc::inference {
namespace {

const char* TypeOf(const Model& model, Operand operand) {
  const bool like_x = ShapeOf(operand) == OperandShape::kLikeX;
  return TypeName(like_x || model.dtype == DType::kFloat64 ? model.dtype : DType::kFloat32);
}

oip::DataType ConfigType(const char* name) {
  oip::DataType type = oip::TYPE_INVALID;
  return oip::DataType_Parse(absl::StrCat("TYPE_", name), &type) ? type : oip::TYPE_INVALID;
}

void ListOperands(Model& model) {
  const bool forward = model.pass == Pass::kForward;
  const bool centered = model.kind != Kind::kRms;
  model.inputs = {kX, kScale, kBias, kResidual};
  if (forward) {
    // Tools ask for every output that is listed, so these are the ones that always exist.
    model.outputs = {kY, kSavedInvVarianceOut};
    if (centered) model.outputs.insert(model.outputs.begin() + 1, kSavedMeanOut);
  } else {
    model.inputs.insert(model.inputs.begin() + 1, kDy);
    if (centered) model.inputs.push_back(kSavedMean);
    model.inputs.push_back(kSavedInvVariance);
    model.outputs = {kDx, kDscale, kDbias};
  }
  if (centered && model.kind != Kind::kGroup && model.kind != Kind::kLayer)
    model.inputs.insert(model.inputs.end(), {kRunningMean, kRunningVariance});
}

}  // namespace

const char* TypeName(DType dtype) {
  // These are in the order of DType.
  constexpr std::array kNames = {"FP32", "FP16", "BF16", "FP64", "INT8", "INT64"};
  return kNames.at(static_cast<size_t>(dtype));
}

Models::Models() {
  for (const Kind kind : kKinds) {
    for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
      for (const DType dtype :
           {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64}) {
        Model& model = models_.emplace_back();
        model.kind = kind;
        model.pass = pass;
        model.dtype = dtype;
        model.name =
            absl::StrCat(Name(model.kind), "_norm", pass == Pass::kForward ? "" : "_backward");
        if (dtype != DType::kFloat32)
          absl::StrAppend(&model.name, "_", absl::AsciiStrToLower(TypeName(dtype)));
        ListOperands(model);
      }
    }
  }
}

absl::StatusOr<Model*> Models::Find(const std::string& name, const std::string& version) {
  if (!version.empty() && version != "1")
    return absl::NotFoundError(absl::StrCat("the version is ", Quote(version), "; expected 1"));
  for (Model& model : models_) {
    if (model.name == name) return &model;
  }
  return absl::NotFoundError(
      absl::StrCat("there is no model ", Quote(name),
                   "; expected one such as group_norm, layer_norm_fp16 or batch_norm_backward"));
}

void Model::Record(const engine::Timing& timing, Duration decode_time) {
  const auto ns = [](Duration duration) { return duration / std::chrono::nanoseconds(1); };
  total_ns += ns(Now() - timing.admitted + decode_time);
  queue_ns += ns(timing.queue);
  gather_ns += ns(timing.gather);
  device_ns += ns(timing.run);
  batches += 1.0 / timing.batch_size;
  ++calls;
}

void Model::Describe(oip::ModelMetadataResponse& metadata) const {
  metadata.set_name(name);
  metadata.add_versions("1");
  metadata.set_platform("normd");
  const auto describe = [&](Operand operand, auto& tensor) {
    tensor.set_name(Name(operand));
    tensor.set_datatype(TypeOf(*this, operand));
    tensor.add_shape(-1);
  };
  for (const Operand operand : inputs) describe(operand, *metadata.add_inputs());
  for (const Operand operand : outputs) describe(operand, *metadata.add_outputs());
}

void Model::Describe(oip::ModelConfig& config) const {
  config.set_name(name);
  config.set_platform("normd");
  config.set_backend("normd");
  const auto describe = [&](Operand operand, auto& tensor) -> auto& {
    tensor.set_name(Name(operand));
    tensor.set_data_type(ConfigType(TypeOf(*this, operand)));
    tensor.add_dims(-1);
    return tensor;
  };
  for (const Operand operand : inputs)
    describe(operand, *config.add_input()).set_optional(!IsRequired(operand));
  for (const Operand operand : outputs) describe(operand, *config.add_output());
}

void Model::Describe(oip::ModelStatistics& statistics) const {
  const uint64_t count = calls;
  statistics.set_name(name);
  statistics.set_version("1");
  statistics.set_inference_count(count);
  statistics.set_execution_count(std::llround(batches.load()));
  oip::InferStatistics& all = *statistics.mutable_inference_stats();
  for (const auto& [stage, ns] : {std::pair{all.mutable_success(), total_ns.load()},
                                  {all.mutable_queue(), queue_ns},
                                  {all.mutable_compute_input(), gather_ns},
                                  {all.mutable_compute_infer(), device_ns},
                                  {all.mutable_compute_output(), 0}}) {
    stage->set_count(count);
    stage->set_ns(ns);
  }
}

}  // namespace normd::rpc::inference
