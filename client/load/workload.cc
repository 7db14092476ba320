#include "client/load/workload.h"

#include <google/protobuf/util/json_util.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "client/cli/npy.h"
#include "normd/kernels/status.h"
#include "wire/convert.h"

namespace normd::load {
namespace {

using nlohmann::json;

template <typename Enum, typename Namer>
absl::StatusOr<Enum> Choose(const json& entry, const char* key, Enum absent, int count,
                            Namer name) {
  if (!entry.contains(key)) return absent;
  std::string names;
  for (int i = 0; i < count; ++i) {
    if (entry[key] == name(static_cast<Enum>(i))) return static_cast<Enum>(i);
    absl::StrAppend(&names, i > 0 ? ", " : "", name(static_cast<Enum>(i)));
  }
  return Invalid(key, " is ", entry[key].dump(), "; expected one of ", names);
}

template <typename Request>
absl::StatusOr<Message> MakeMessage(const json& entry, unsigned seed) {
  Request request;
  const auto parsed =
      google::protobuf::util::JsonStringToMessage(entry.at("norm").dump(), request.mutable_norm());
  if (!parsed.ok()) return Invalid("norm: ", parsed.ToString());
  NORMD_ASSIGN_OR_RETURN(const DType dtype, Choose(entry, "dtype", DType::kFloat32, 4,
                                                   [](DType type) { return Name(type); }));
  for (const Operand operand : {kX, kDy, kScale, kBias}) {
    const char* key = operand <= kDy ? "shape" : "parameter_shape";
    if (wire::FindField(request, operand) == nullptr || (operand > kDy && !entry.contains(key)))
      continue;
    NORMD_ASSIGN_OR_RETURN(cli::Array array, cli::Sample(entry.at(key).get<std::vector<int64_t>>(),
                                                         key, seed * 16 + operand));
    if (operand <= kDy && dtype != DType::kFloat32) array = cli::Convert(array, dtype);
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
  NORMD_ASSIGN_OR_RETURN(item.transport,
                         Choose(entry, "transport", transport, kTransportNames.size(),
                                [](Transport t) { return kTransportNames[static_cast<int>(t)]; }));
  NORMD_ASSIGN_OR_RETURN(
      item.expected, Choose(entry, "expect", absl::StatusCode::kOk, 17, absl::StatusCodeToString));
  NORMD_ASSIGN_OR_RETURN(item.message, entry.value("backward", false)
                                           ? MakeMessage<v1::BackwardRequest>(entry, index)
                                           : MakeMessage<v1::ForwardRequest>(entry, index));
  return item;
}

}  // namespace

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
