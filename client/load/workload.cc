#include "client/load/workload.h"

#include <google/protobuf/util/json_util.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "client/files/array.h"
#include "normd/kernels/status.h"
#include "wire/convert.h"

namespace normd::load {
namespace {

using nlohmann::json;

std::string Name(absl::StatusCode code) { return absl::StatusCodeToString(code); }

template <typename Enum, size_t kCount>
absl::StatusOr<Enum> Choose(const json& entry, const char* key, Enum absent,
                            const std::array<Enum, kCount>& values) {
  if (!entry.contains(key)) return absent;
  std::string names;
  for (const Enum value : values) {
    if (entry[key] == Name(value)) return value;
    absl::StrAppend(&names, names.empty() ? "" : ", ", Name(value));
  }
  return Invalid(key, " is ", entry[key].dump(), "; expected one of ", names);
}

constexpr std::array kFloatTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                                    DType::kFloat64};

// gRPC numbers its status codes from 0 to 16.
constexpr auto kStatusCodes = [] {
  std::array<absl::StatusCode, 17> codes{};
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<absl::StatusCode>(i);
  return codes;
}();

template <typename Request>
absl::StatusOr<Message> MakeMessage(const json& entry, unsigned seed) {
  Request request;
  const auto parsed =
      google::protobuf::util::JsonStringToMessage(entry.at("norm").dump(), request.mutable_norm());
  if (!parsed.ok()) return Invalid("norm: ", parsed.ToString());
  NORMD_ASSIGN_OR_RETURN(const DType dtype, Choose(entry, "dtype", DType::kFloat32, kFloatTypes));
  for (const Operand operand : {kX, kDy, kScale, kBias}) {
    const char* key = IsRequired(operand) ? "shape" : "parameter_shape";
    if (wire::FindField(request, operand) == nullptr ||
        (!IsRequired(operand) && !entry.contains(key)))
      continue;
    NORMD_ASSIGN_OR_RETURN(cli::Array array, cli::Sample(entry.at(key).get<std::vector<int64_t>>(),
                                                         key, seed * 16 + operand));
    if (IsRequired(operand) && dtype != DType::kFloat32) array = cli::Convert(array, dtype);
    v1::Tensor& tensor = *wire::AddTensor(request, operand);
    wire::Describe(array.spec, tensor);
    tensor.set_data(std::move(array.data));
  }
  return request;
}

absl::StatusOr<Item> ReadItem(const json& entry, unsigned index, Transport transport) {
  constexpr std::array kKeys = {"name",  "weight",          "transport", "backward", "norm",
                                "shape", "parameter_shape", "dtype",     "expect"};
  for (const auto& [key, value] : entry.get<json::object_t>()) {
    if (std::find(kKeys.begin(), kKeys.end(), key) == kKeys.end())
      return Invalid("there is no key ", json(key).dump());
  }
  Item item{entry.value("name", absl::StrCat("item ", index + 1)), entry.value("weight", 1.0)};
  if (!(item.weight > 0)) return Invalid("weight is ", item.weight, "; expected more than 0");
  NORMD_ASSIGN_OR_RETURN(item.transport, Choose(entry, "transport", transport, kTransports));
  NORMD_ASSIGN_OR_RETURN(item.expected,
                         Choose(entry, "expect", absl::StatusCode::kOk, kStatusCodes));
  NORMD_ASSIGN_OR_RETURN(item.message, entry.value("backward", false)
                                           ? MakeMessage<v1::BackwardRequest>(entry, index)
                                           : MakeMessage<v1::ForwardRequest>(entry, index));
  return item;
}

}  // namespace

const char* Name(Transport transport) {
  switch (transport) {
    case Transport::kUnary:
      return "unary";
    case Transport::kChunked:
      return "chunked";
    case Transport::kStream:
      return "stream";
    case Transport::kSharedMemory:
      return "shm";
    case Transport::kCudaIpc:
      return "cuda-ipc";
    case Transport::kHandle:
      return "handle";
  }
  return "";
}

absl::StatusOr<std::vector<Item>> ReadWorkload(const std::string& path, Transport transport) {
  std::ifstream file(path);
  if (!file) return Invalid("cannot read ", path);
  std::vector<Item> items;
  const auto blame = [&](absl::string_view cause) {
    return Invalid(path, ", item ", items.size() + 1, ": ", cause);
  };
  try {
    for (const json& entry : json::parse(file).get<json::array_t>()) {
      absl::StatusOr<Item> item = ReadItem(entry, items.size(), transport);
      if (!item.ok()) return blame(item.status().message());
      items.push_back(*std::move(item));
    }
  } catch (const json::parse_error& error) {
    return Invalid(path, ": ", error.what());
  } catch (const json::exception& error) {
    return blame(error.what());
  }
  if (items.empty()) return Invalid(path, " lists nothing");
  return items;
}

}  // namespace normd::load
