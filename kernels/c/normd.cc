// The C library.

#include "normd/normd.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "kernels/c/device_plan.h"
#include "kernels/c/dlpack.h"
#include "kernels/op/operands.h"
#include "normd/kernels/shards.h"
#include "normd/kernels/status.h"

namespace normd::internal {
namespace {

// The C enums repeat the numbers of the C++ ones, which never change either.
static_assert(NORMD_DBIAS == int{kDbias} && NORMD_SAVED_Y == int{kSavedY});
static_assert(NORMD_KIND_RMS == static_cast<int>(Kind::kRms));
static_assert(NORMD_ACTIVATION_HARDSWISH + 1 == kActivations.size());
static_assert(NORMD_PASS_GRADIENT_SUMS == static_cast<int>(Pass::kGradientSums));

// These are outputs that the C API knows by the names of their inputs.
constexpr OperandSet kUnnamed = {kSavedMeanOut, kSavedInvVarianceOut, kRunningMeanOut,
                                 kRunningVarianceOut};

// The descriptor's size in the first release that had it.
constexpr size_t kLeastDescriptorBytes = offsetof(normd_descriptor, cpu_threads) + sizeof(int32_t);

using Tensors = std::array<std::optional<PlacedTensor>, kNumOperands>;

std::string& LastError() {
  thread_local std::string message;
  return message;
}

// No exception may reach a caller in C.
template <typename Body>
normd_status Report(const Body& body) {
  try {
    const absl::Status status = body();
    if (status.ok()) return NORMD_OK;
    LastError() = std::string(status.message());
    if (absl::IsInvalidArgument(status)) return NORMD_INVALID_ARGUMENT;
    if (absl::IsUnavailable(status)) return NORMD_UNAVAILABLE;
    return absl::IsResourceExhausted(status) ? NORMD_OUT_OF_MEMORY : NORMD_INTERNAL;
  } catch (const std::bad_alloc&) {
    LastError() = "out of memory";
    return NORMD_OUT_OF_MEMORY;
  }
}

// C may put any number in an enum, which C++ must not read as that enum.
template <typename CEnum>
int NumberOf(const CEnum& value) {
  int number = 0;
  std::memcpy(&number, &value, sizeof(number));
  return number;
}

template <typename Enum, typename CEnum>
absl::StatusOr<Enum> ReadEnum(const CEnum& value, size_t count, const char* field) {
  const int number = NumberOf(value);
  if (number >= 0 && static_cast<size_t>(number) < count) return static_cast<Enum>(number);
  return Invalid("descriptor.", field, " is ", number, "; expected 0 to ", count - 1);
}

// Fields that the caller does not know get their defaults. One that we do not know must be unused.
absl::StatusOr<normd_descriptor> CopyDescriptor(const normd_descriptor* given) {
  if (given == nullptr || given->size < kLeastDescriptorBytes || given->size > 4096)
    return Invalid("the descriptor is null or has a bad size; start from NORMD_DESCRIPTOR_INIT");
  normd_descriptor known = NORMD_DESCRIPTOR_INIT;
  const size_t shared = std::min(given->size, sizeof(known));
  std::memcpy(&known, given, shared);
  const auto* bytes = reinterpret_cast<const char*>(given);
  if (std::any_of(bytes + shared, bytes + given->size, [](char byte) { return byte != 0; }))
    return Invalid("the descriptor sets a field that is newer than normd ", normd_version());
  return known;
}

absl::StatusOr<ProblemSpec> ReadDescriptor(const normd_descriptor& d) {
  ProblemSpec spec;
  Descriptor& norm = spec.norm;
  NORMD_ASSIGN_OR_RETURN(spec.pass, ReadEnum<Pass>(d.pass, 4, "pass"));
  NORMD_ASSIGN_OR_RETURN(norm.kind, ReadEnum<Kind>(d.kind, kKinds.size(), "kind"));
  NORMD_ASSIGN_OR_RETURN(norm.layout, ReadEnum<Layout>(d.layout, 2, "layout"));
  NORMD_ASSIGN_OR_RETURN(norm.activation,
                         ReadEnum<Activation>(d.activation, kActivations.size(), "activation"));
  NORMD_ASSIGN_OR_RETURN(const int mode, ReadEnum<int>(d.mode, 3, "mode"));
  if (mode != NORMD_MODE_UNSET)
    norm.mode = mode == NORMD_MODE_TRAINING ? Mode::kTraining : Mode::kInference;
  if (d.num_axes > kMaxRank || (d.num_axes > 0 && d.axes == nullptr))
    return Invalid("descriptor.num_axes is ", d.num_axes, "; expected at most ", kMaxRank, " axes");
  norm.axes.assign(d.axes, d.axes + d.num_axes);
  norm.groups = d.groups;
  norm.epsilon = d.epsilon;
  norm.momentum = d.momentum;
  norm.scale_offset = d.scale_offset;
  norm.biased_running_variance = d.biased_running_variance != 0;
  if (norm.activation == Activation::kLeakyRelu) norm.activation_alpha = d.leaky_relu_alpha;
  if (d.y_quant_scale != 0) norm.output_quant_scale = d.y_quant_scale;
  return spec;
}

absl::Status ReadTensors(Pass pass, const normd_tensor* list, size_t count, Tensors& tensors) {
  if (list == nullptr && count > 0) return Invalid("the list of tensors is null");
  for (size_t i = 0; i < count; ++i) {
    const int number = NumberOf(list[i].operand);
    auto operand = static_cast<Operand>(number);
    if (number < 0 || number >= kNumOperands || kUnnamed.has(operand))
      return Invalid("tensors[", i, "].operand is ", number, "; expected a normd_operand");
    if (pass == Pass::kForward && operand == kSavedMean) operand = kSavedMeanOut;
    if (pass == Pass::kForward && operand == kSavedInvVariance) operand = kSavedInvVarianceOut;
    if (list[i].tensor == nullptr) return Invalid(Name(operand), " is null; expected a DLTensor");
    if (tensors[operand]) return Invalid(Name(operand), " is listed twice");
    NORMD_ASSIGN_OR_RETURN(tensors[operand], FromDlpack(*list[i].tensor, Name(operand)));
  }
  if (!tensors[kX]) return Invalid("x is missing; expected a tensor");
  for (const Operand operand : AllOperands()) {
    if (tensors[operand] && tensors[operand]->device != tensors[kX]->device)
      return Invalid(Name(operand), " is on another device than x; expected them all on one");
  }
  return absl::OkStatus();
}

// Whether both have the same elements at the same places. Axes of extent 1 do not count.
bool SameLayout(const TensorSpec& a, const TensorSpec& b) {
  const auto axes = [](const TensorSpec& spec) {
    absl::InlinedVector<std::pair<int64_t, int64_t>, kMaxRank> list;
    const Dims strides = spec.EffectiveStrides();
    for (size_t i = 0; i < spec.shape.size(); ++i) {
      if (spec.shape[i] != 1) list.emplace_back(spec.shape[i], spec.Elements() ? strides[i] : 0);
    }
    return list;
  };
  return a.dtype == b.dtype && axes(a) == axes(b);
}

absl::Status Expect(Operand operand, TensorSpec given, const TensorSpec& wanted) {
  given.quant_scale = wanted.quant_scale;
  NORMD_RETURN_IF_ERROR(given.Validate(Name(operand)));
  if (SameLayout(given, wanted) && (!kElementwiseSet.has(operand) || given.shape == wanted.shape)) {
    return absl::OkStatus();
  }
  const auto describe = [](const TensorSpec& spec) {
    return absl::StrCat(Name(spec.dtype), " ", ToString(spec.shape), " with strides ",
                        ToString(spec.EffectiveStrides()));
  };
  return Invalid(Name(operand), " is ", describe(given), "; expected ", describe(wanted));
}

absl::Status CheckAgainst(const DevicePlan& plan, const Tensors& tensors) {
  const Problem& problem = plan.problem();
  if (tensors[kX]->device != plan.device()) return Invalid("x is not on the plan's device");
  for (const Operand operand : AllOperands()) {
    if (operand == kRunningMeanOut || operand == kRunningVarianceOut) continue;
    if (problem.has(operand) != tensors[operand].has_value()) {
      return Invalid(Name(operand), tensors[operand] ? " was given" : " is missing",
                     "; expected the tensors that the plan was made for");
    }
    if (tensors[operand])
      NORMD_RETURN_IF_ERROR(Expect(operand, tensors[operand]->spec, problem.spec(operand)));
  }
  return absl::OkStatus();
}

absl::StatusOr<DevicePlan> MakePlan(const normd_descriptor& descriptor, const normd_tensor* list,
                                    size_t count) {
  NORMD_ASSIGN_OR_RETURN(ProblemSpec spec, ReadDescriptor(descriptor));
  Tensors tensors;
  NORMD_RETURN_IF_ERROR(ReadTensors(spec.pass, list, count, tensors));
  tensors[kX]->spec.quant_scale = descriptor.x_quant_scale;
  for (const Operand operand : AllOperands()) {
    if (!tensors[operand]) continue;
    TensorSpec& tensor = tensors[operand]->spec;
    if (IsInput(operand)) {
      spec.inputs[operand] = tensor;
      continue;
    }
    spec.outputs.push_back(operand);
    if (ShapeOf(operand) != OperandShape::kLikeX) continue;
    if (tensor.dtype == DType::kInt8) tensor.quant_scale = 1;
    NORMD_RETURN_IF_ERROR(tensor.Validate(Name(operand)));
    if (operand != kSum) spec.norm.output_dtype = tensor.dtype;
    spec.output_strides = tensor.EffectiveStrides();
  }
  spec.running_in_place = spec.pass == Pass::kForward && spec.norm.mode == Mode::kTraining &&
                          tensors[kRunningMean] && tensors[kRunningVariance];
  if (spec.running_in_place)
    spec.outputs.insert(spec.outputs.end(), {kRunningMeanOut, kRunningVarianceOut});
  if (spec.outputs.empty()) return Invalid("the tensors include no output; expected at least one");
  NORMD_ASSIGN_OR_RETURN(DevicePlan plan,
                         DevicePlan::Create(spec, tensors[kX]->device, descriptor.shared_gpu != 0));
  NORMD_RETURN_IF_ERROR(CheckAgainst(plan, tensors));
  return plan;
}

}  // namespace
}  // namespace normd::internal

struct normd_plan {
  normd::internal::DevicePlan plan;
  int threads;
};

normd_status normd_plan_create(const normd_descriptor* descriptor, const normd_tensor* tensors,
                               size_t num_tensors, normd_plan** plan) {
  using namespace normd::internal;  // NOLINT(google-build-using-namespace)
  return Report([&]() -> absl::Status {
    if (plan == nullptr) return normd::Invalid("the place for the plan is null");
    *plan = nullptr;
    NORMD_ASSIGN_OR_RETURN(const normd_descriptor known, CopyDescriptor(descriptor));
    if (known.cpu_threads < 0 || known.cpu_threads > 4096)
      return normd::Invalid("descriptor.cpu_threads is ", known.cpu_threads,
                            "; expected 0 to 4096");
    NORMD_ASSIGN_OR_RETURN(DevicePlan made, MakePlan(known, tensors, num_tensors));
    *plan = new normd_plan{std::move(made), known.cpu_threads};
    return absl::OkStatus();
  });
}

void normd_plan_destroy(normd_plan* plan) { delete plan; }

size_t normd_plan_workspace_bytes(const normd_plan* plan) {
  return plan == nullptr ? 0 : plan->plan.workspace_bytes();
}

const char* normd_plan_describe(const normd_plan* plan) {
  return plan == nullptr ? "" : plan->plan.description().c_str();
}

normd_status normd_plan_run(const normd_plan* plan, const normd_tensor* tensors, size_t num_tensors,
                            void* workspace, size_t workspace_bytes, void* stream) {
  using namespace normd::internal;  // NOLINT(google-build-using-namespace)
  return Report([&]() -> absl::Status {
    if (plan == nullptr) return normd::Invalid("the plan is null");
    Tensors given;
    NORMD_RETURN_IF_ERROR(ReadTensors(plan->plan.problem().pass(), tensors, num_tensors, given));
    NORMD_RETURN_IF_ERROR(CheckAgainst(plan->plan, given));
    if (workspace_bytes < plan->plan.workspace_bytes()) {
      return normd::Invalid("the workspace has ", workspace_bytes, " bytes; expected ",
                            plan->plan.workspace_bytes());
    }
    normd::Buffers buffers;
    for (const normd::Operand operand : normd::AllOperands()) {
      if (given[operand]) buffers.Set(operand, given[operand]->data);
    }
    return plan->plan.Run(buffers, workspace, stream, plan->threads);
  });
}

void normd_merge_shard(normd_pass pass, const double* shard, double* total, size_t statistics) {
  normd::MergeShard(static_cast<normd::Pass>(pass),
                    {reinterpret_cast<const normd::Partial*>(shard), statistics},
                    {reinterpret_cast<normd::Partial*>(total), statistics});
}

const char* normd_last_error() { return normd::internal::LastError().c_str(); }

const char* normd_version() { return NORMD_VERSION; }
