#include "server/engine/attachments.h"

#include <algorithm>

#include "normd/kernels/status.h"
#include "server/base/quote.h"

namespace normd::engine {
namespace {

constexpr std::array<std::pair<Operand, Operand>, 2> kRunning = {
    {{kRunningMean, kRunningMeanOut}, {kRunningVariance, kRunningVarianceOut}}};

// Takes the stored description, or checks the caller's view against it.
absl::Status Describe(const TensorSpec& stored, bool typed, const char* name, TensorSpec& spec) {
  if (typed && spec.dtype != stored.dtype)
    return Invalid(name, ".dtype is ", Name(spec.dtype), "; its handle holds ", Name(stored.dtype));
  if (spec.shape.empty() && !spec.strides.empty())
    return Invalid(name, " has strides and no shape; expected both or neither beside a handle");
  spec.dtype = stored.dtype;
  if (spec.quant_scale == 0) spec.quant_scale = stored.quant_scale;
  if (spec.shape.empty())
    std::tie(spec.shape, spec.strides) = std::tie(stored.shape, stored.strides);
  NORMD_RETURN_IF_ERROR(spec.Validate(name));
  return spec.CheckPayload(absl::StrCat(name, ".handle"), stored.Bytes());
}

absl::Status CheckRange(const Attachment& attachment, const TensorSpec& spec) {
  const store::RegionSpec& region = attachment.region->spec;
  const size_t offset = attachment.offset - region.offset;
  if (attachment.bytes > attachment.room) {
    return Invalid(Name(attachment.operand), " takes ", attachment.bytes, " bytes from offset ",
                   offset, "; region ", Quote(region.name), " has ", attachment.room, " for it");
  }
  if (attachment.offset % SizeOf(spec.dtype) != 0) {
    return Invalid(Name(attachment.operand), " starts at byte ", attachment.offset,
                   " of its region's memory; expected a multiple of ", SizeOf(spec.dtype));
  }
  return absl::OkStatus();
}

bool Overlap(const Attachment& a, const Attachment& b) {
  if (!a.region || !b.region || a.bytes == 0 || b.bytes == 0) return false;
  // Files are read before any is written, so there an output may replace an input.
  const bool same = a.file ? b.file != nullptr && a.file->SameFile(*b.file) &&
                                 !IsInput(a.operand) && !IsInput(b.operand)
                           : a.region->spec.cuda_ipc_handle == b.region->spec.cuda_ipc_handle;
  return same && a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes;
}

}  // namespace

absl::StatusOr<Attachments> Attachments::Resolve(Request& request, Storage& storage) {
  Attachments attachments;
  if (request.bindings.empty()) return attachments;
  for (const Binding& binding : request.bindings)
    NORMD_RETURN_IF_ERROR(attachments.Add(binding, request.caller.identity, storage));
  NORMD_RETURN_IF_ERROR(attachments.ReadHandles(request, storage.residents()));
  NORMD_RETURN_IF_ERROR(attachments.AddUpdates(request.spec));
  for (const Attachment& attachment : attachments.all_) {
    if (attachment.ttl_seconds && attachments.home_ == nullptr)
      attachments.home_ = *storage.FindDevice("", "");
  }
  return attachments;
}

absl::Status Attachments::Add(const Binding& binding, const std::string& identity,
                              Storage& storage) {
  const char* name = Name(binding.operand);
  if (Find(binding.operand) != nullptr) return Invalid(name, " has two placements; expected one");
  Attachment& attachment = all_.emplace_back(Attachment{binding.operand});
  if (const auto* held = std::get_if<HandleRef>(&binding.place)) {
    attachment.handle = held->handle;
    NORMD_ASSIGN_OR_RETURN(
        attachment.entry,
        storage.residents().Find(identity, held->handle, absl::StrCat(name, ".handle")));
    return absl::OkStatus();
  }
  if (const auto* keep = std::get_if<Keep>(&binding.place)) {
    attachment.ttl_seconds = keep->ttl_seconds;
    if (keep->device.empty()) return absl::OkStatus();
    NORMD_ASSIGN_OR_RETURN(device::Device * device,
                           storage.FindDevice(keep->device, "keep.device"));
    return SetHome(device, binding.operand);
  }
  const auto& place = std::get<RegionRef>(binding.place);
  NORMD_ASSIGN_OR_RETURN(attachment.region, storage.regions().Find(identity, place.name));
  const store::Region& region = *attachment.region;
  if (place.offset < 0 || place.offset > region.spec.size) {
    return Invalid(name, " has offset ", place.offset, "; region ", Quote(place.name), " has ",
                   region.spec.size, " bytes");
  }
  attachment.offset = region.spec.offset + place.offset;
  attachment.room = std::clamp<int64_t>(place.most_bytes, 0, region.spec.size - place.offset);
  attachment.file = region.file.get();
  if (region.file) return absl::OkStatus();
  attachment.memory = {region.memory, region.memory.get() + attachment.offset};
  return SetHome(region.device, binding.operand);
}

absl::Status Attachments::SetHome(device::Device* device, Operand operand) {
  if (home_ != nullptr && home_->name != device->name) {
    return Invalid(Name(operand), " is on ", device->name, "; expected ", home_->name,
                   ", with the call's other tensors");
  }
  home_ = device;
  return absl::OkStatus();
}

absl::Status Attachments::ReadHandles(Request& request, const store::Residents& residents) {
  std::vector<store::Residents::EntryPtr> entries;
  for (const Attachment& attachment : all_) {
    if (attachment.entry) entries.push_back(attachment.entry);
  }
  const std::vector<store::Resident> tensors = residents.Read(entries);
  auto tensor = tensors.begin();
  for (size_t i = 0; i < all_.size(); ++i) {
    Attachment& attachment = all_[i];
    if (!attachment.entry) continue;
    attachment.memory = tensor->memory;
    attachment.stored = tensor->spec;
    NORMD_RETURN_IF_ERROR(SetHome(tensor->device, attachment.operand));
    NORMD_RETURN_IF_ERROR(
        Describe(tensor++->spec, std::get<HandleRef>(request.bindings[i].place).typed,
                 Name(attachment.operand), *request.spec.inputs[attachment.operand]));
  }
  return absl::OkStatus();
}

absl::Status Attachments::AddUpdates(ProblemSpec& spec) {
  if (spec.pass != Pass::kForward || spec.norm.mode != Mode::kTraining) return absl::OkStatus();
  for (const auto& [in, out] : kRunning) {
    const Attachment* held = Find(in);
    if (held == nullptr || !held->entry || Find(out) != nullptr) continue;
    all_.push_back(
        {.operand = out, .entry = held->entry, .handle = held->handle, .stored = held->stored});
    if (!spec.outputs.empty() && std::count(spec.outputs.begin(), spec.outputs.end(), out) == 0)
      spec.outputs.push_back(out);
  }
  const auto updated = Updated();
  if (updated.size() == 2 && updated[0] == updated[1])
    return Invalid("running_mean and running_variance are one handle; expected two to update");
  return absl::OkStatus();
}

absl::Status Attachments::Check(const ProblemSpec& spec, const Problem& problem) {
  for (Attachment& attachment : all_) {
    const char* name = Name(attachment.operand);
    if (!IsInput(attachment.operand) && !problem.has(attachment.operand))
      return Invalid("placements lists ", name, ", which this call does not give");
    const TensorSpec& tensor = IsInput(attachment.operand) ? *spec.inputs[attachment.operand]
                                                           : problem.spec(attachment.operand);
    attachment.bytes = tensor.Bytes();
    if (attachment.region) NORMD_RETURN_IF_ERROR(CheckRange(attachment, tensor));
    if (IsInput(attachment.operand) || !attachment.entry) continue;
    const TensorSpec& stored = attachment.stored;
    const TensorSpec& view =
        *spec.inputs[attachment.operand == kRunningMeanOut ? kRunningMean : kRunningVariance];
    if (stored.dtype != tensor.dtype || stored.Bytes() != tensor.Bytes() ||
        view.EffectiveStrides() != tensor.EffectiveStrides()) {
      return Invalid(name, ".handle holds ", Name(stored.dtype),
                     "; to be updated on the server it must be dense ", Name(tensor.dtype));
    }
  }
  for (const Attachment& out : all_) {
    for (const Attachment& other : all_) {
      if (!IsInput(out.operand) && &other != &out && Overlap(out, other))
        return Invalid(Name(out.operand), " overlaps ", Name(other.operand),
                       " in their region; expected them apart");
    }
  }
  return absl::OkStatus();
}

absl::Status Attachments::Reserve(const std::string& identity, const Problem& problem,
                                  store::Residents& residents) {
  for (Attachment& out : all_) {
    if (out.ttl_seconds) {
      NORMD_ASSIGN_OR_RETURN(out.draft, residents.Begin(identity, problem.spec(out.operand), *home_,
                                                        *out.ttl_seconds));
    } else if (out.entry && !IsInput(out.operand)) {
      NORMD_ASSIGN_OR_RETURN(out.draft,
                             residents.BeginUpdate(identity, problem.spec(out.operand), *home_));
    }
  }
  return absl::OkStatus();
}

absl::Status Attachments::Allocate(store::Residents& residents) {
  for (Attachment& out : all_) {
    if (out.draft.tensor.device == nullptr || out.memory) continue;
    NORMD_RETURN_IF_ERROR(residents.Allocate(out.draft));
    out.memory = out.draft.tensor.memory;
  }
  return absl::OkStatus();
}

void Attachments::Refresh(const store::Residents& residents) {
  const auto updated = Updated();
  const std::vector<store::Resident> tensors = residents.Read(updated);
  for (size_t i = 0; i < updated.size(); ++i) {
    for (Attachment& in : all_) {
      if (IsInput(in.operand) && in.entry == updated[i]) in.memory = tensors[i].memory;
    }
  }
}

absl::Status Attachments::OpenFiles(bool pinned) {
  for (Attachment& attachment : all_) {
    if (!attachment.file) continue;
    // There are pinned pages only while the file covers the whole region.
    if (pinned) attachment.memory = attachment.file->Pinned(attachment.offset);
    if (!attachment.memory)
      NORMD_RETURN_IF_ERROR(attachment.file->CheckReaches(attachment.offset + attachment.bytes));
  }
  return absl::OkStatus();
}

void Attachments::Commit(const std::string& identity, bool publish, store::Residents& residents,
                         Reply& reply) {
  std::vector<std::pair<store::Residents::EntryPtr, device::Block>> updates;
  for (Attachment& out : all_) {
    if (IsInput(out.operand)) continue;
    Output& output = *std::find_if(reply.outputs.begin(), reply.outputs.end(),
                                   [&](const Output& o) { return o.operand == out.operand; });
    if (out.region) {
      output.region = {out.region->spec.name,
                       static_cast<int64_t>(out.offset) - out.region->spec.offset};
    } else if (out.entry) {
      updates.emplace_back(out.entry, out.memory);
      output.handle = out.handle;
    } else if (publish) {
      output.handle = residents.Publish(identity, std::move(out.draft));
    }
  }
  residents.Replace(std::move(updates));
}

const Attachment* Attachments::Find(Operand operand) const {
  const auto found = std::find_if(all_.begin(), all_.end(),
                                  [&](const Attachment& a) { return a.operand == operand; });
  return found == all_.end() ? nullptr : &*found;
}

std::vector<store::Residents::EntryPtr> Attachments::Updated() const {
  std::vector<store::Residents::EntryPtr> entries;
  for (const Attachment& attachment : all_) {
    if (attachment.entry && !IsInput(attachment.operand)) entries.push_back(attachment.entry);
  }
  return entries;
}

}  // namespace normd::engine
