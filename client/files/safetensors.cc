#include "client/files/safetensors.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "normd/kernels/status.h"

namespace normd::cli {
namespace {

using nlohmann::json;

// This is the limit of the format's own library.
constexpr uint64_t kMostHeaderBytes = 100'000'000;

constexpr std::array<std::pair<std::string_view, StoredType>, 13> kTypes = {{{"F64", {'f', 8}},
                                                                             {"F32", {'f', 4}},
                                                                             {"F16", {'f', 2}},
                                                                             {"BF16", {'B', 2}},
                                                                             {"I64", {'i', 8}},
                                                                             {"I32", {'i', 4}},
                                                                             {"I16", {'i', 2}},
                                                                             {"I8", {'i', 1}},
                                                                             {"U64", {'u', 8}},
                                                                             {"U32", {'u', 4}},
                                                                             {"U16", {'u', 2}},
                                                                             {"U8", {'u', 1}},
                                                                             {"BOOL", {'b', 1}}}};

const char* TypeName(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return "F32";
    case DType::kFloat16:
      return "F16";
    case DType::kBFloat16:
      return "BF16";
    case DType::kFloat64:
      return "F64";
    case DType::kInt8:
      return "I8";
    case DType::kInt64:
      return "I64";
  }
  return "";
}

// Nothing unless the entry has a list of whole numbers from 0 up under `key`.
std::optional<Dims> NumbersAt(const json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  Dims numbers;
  for (const json& number : *list) {
    if (!number.is_number_unsigned() || numbers.emplace_back(number.get<int64_t>()) < 0)
      return std::nullopt;
  }
  return numbers;
}

}  // namespace

bool Safetensors::Resembles(std::string_view file) {
  const size_t first = file.substr(0, 4096).find_first_not_of(" \t\r\n", sizeof(uint64_t));
  return first != std::string_view::npos && file[first] == '{';
}

absl::StatusOr<Safetensors> Safetensors::Parse(std::string_view file) {
  uint64_t length = 0;
  if (file.starts_with("version https://git-lfs"))
    return Invalid("this is a Git LFS pointer, not the file itself; run git lfs pull");
  if (!Resembles(file)) return Invalid("this is not a safetensors file");
  std::memcpy(&length, file.data(), sizeof(length));
  file.remove_prefix(sizeof(length));
  if (length > kMostHeaderBytes)
    return Invalid("its header has ", length, " bytes; expected at most ", kMostHeaderBytes);
  if (length > file.size()) return Invalid("it ends inside its header");
  const json header = json::parse(file.substr(0, length), nullptr, false);
  if (!header.is_object()) return Invalid("its header is not valid JSON");
  const std::string_view data = file.substr(length);

  Safetensors parsed;
  std::vector<std::pair<int64_t, int64_t>> ranges;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const std::optional<Dims> shape = NumbersAt(entry, "shape");
    const std::optional<Dims> offsets = NumbersAt(entry, "data_offsets");
    if (!shape || !offsets || offsets->size() != 2 || offsets->front() > offsets->back() ||
        !entry.contains("dtype") || !entry["dtype"].is_string())
      return Invalid("its header lacks a valid dtype, shape or data_offsets for ", QuoteName(name));
    const auto [begin, end] = ranges.emplace_back(offsets->front(), offsets->back());
    if (end > std::ssize(data)) {
      return Invalid("it is cut short: ", QuoteName(name), " ends at byte ", end,
                     " of its data, which has ", data.size());
    }
    parsed.entries_[name] = {entry["dtype"].get<std::string>(), shape->empty() ? Dims{1} : *shape,
                             data.substr(begin, end - begin)};
  }
  std::ranges::sort(ranges);
  ranges.emplace_back(data.size(), data.size());
  for (int64_t covered = 0; const auto& [begin, end] : ranges) {
    if (begin != covered)
      return Invalid("its tensors ", begin < covered ? "overlap" : "leave bytes unused",
                     " at byte ", std::min(begin, covered), " of its data");
    covered = end;
  }
  return parsed;
}

std::vector<std::string> Safetensors::names() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) names.push_back(name);
  return names;
}

absl::StatusOr<Array> Safetensors::Read(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) return Invalid("it has no tensor ", QuoteName(name));
  const Entry& entry = found->second;
  const auto* type =
      std::ranges::find(kTypes, entry.dtype, [](const auto& one) { return one.first; });
  if (type == kTypes.end()) {
    return Invalid("the type of ", QuoteName(name), " is ", QuoteName(entry.dtype),
                   "; expected F16, BF16, F32, F64 or integers");
  }
  absl::StatusOr<Array> array = FromStored(type->second, entry.shape, std::string(entry.data));
  if (!array.ok()) return Invalid("tensor ", QuoteName(name), ": ", array.status().message());
  return array;
}

std::string FormatSafetensors(const std::map<std::string, const Array*>& arrays) {
  std::vector<std::pair<std::string, const Array*>> ordered(arrays.begin(), arrays.end());
  // With the widest types first, every tensor starts on a multiple of its element's size.
  std::ranges::sort(ordered, std::less(), [](const auto& one) {
    return std::pair(-SizeOf(one.second->spec.dtype), std::string_view(one.first));
  });
  json header = json::object();
  int64_t end = 0;
  for (const auto& [name, array] : ordered) {
    const TensorSpec& spec = array->spec;
    const int64_t begin = std::exchange(end, end + spec.Elements() * SizeOf(spec.dtype));
    header[name] = {{"dtype", TypeName(spec.dtype)},
                    {"shape", std::vector<int64_t>(spec.shape.begin(), spec.shape.end())},
                    {"data_offsets", {begin, end}}};
  }
  std::string text = header.dump();
  text.append(-text.size() % 8, ' ');
  const uint64_t length = text.size();
  std::string file(reinterpret_cast<const char*>(&length), sizeof(length));
  file.reserve(sizeof(length) + length + end);
  file += text;
  for (const auto& [name, array] : ordered) {
    if (array->spec.strides.empty()) {
      file += array->data;
    } else {
      file += Convert(*array, array->spec.dtype).data;
    }
  }
  return file;
}

}  // namespace normd::cli
