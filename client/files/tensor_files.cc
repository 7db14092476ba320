#include "client/files/tensor_files.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "client/files/io.h"
#include "client/files/npy.h"
#include "normd/kernels/status.h"

namespace normd::cli {
namespace {

constexpr std::string_view kEnding = ".safetensors";

// The file, and the name that follows it if there is one.
std::pair<std::string, std::optional<std::string>> Split(const std::string& path) {
  const size_t at = absl::AsciiStrToLower(path).find(std::string(kEnding) + ":");
  if (at == std::string::npos) return {path, std::nullopt};
  return {path.substr(0, at + kEnding.size()), path.substr(at + kEnding.size() + 1)};
}

std::string ListSome(const std::vector<std::string>& names) {
  constexpr size_t kListed = 8;
  std::string text = names.empty() ? "none" : "";
  for (size_t i = 0; i < std::min(names.size(), kListed); ++i)
    absl::StrAppend(&text, i > 0 ? ", " : "", QuoteName(names[i]));
  return names.size() > kListed ? absl::StrCat(text, " and ", names.size() - kListed, " more")
                                : text;
}

}  // namespace

bool HasSafetensorsName(const std::string& path) {
  return absl::AsciiStrToLower(path).ends_with(kEnding);
}

absl::StatusOr<const TensorReader::File*> TensorReader::Open(const std::string& path) {
  const auto [found, is_new] = files_.try_emplace(path);
  File& file = found->second;
  if (!is_new) return &file;
  NORMD_ASSIGN_OR_RETURN(file.bytes, ReadFile(path));
  // A pipe has no name to go by.
  const bool has_json = file.bytes.size() > 8 && file.bytes[8] == '{';
  if (file.bytes.starts_with("\x93NUMPY") || !(has_json || HasSafetensorsName(path))) return &file;
  absl::StatusOr<Safetensors> parsed = Safetensors::Parse(file.bytes);
  if (!parsed.ok()) return Blame(path, parsed.status());
  file.named = *std::move(parsed);
  return &file;
}

absl::StatusOr<std::vector<std::string>> TensorReader::Names(const std::string& path) {
  if (Split(path).second) return std::vector<std::string>();
  NORMD_ASSIGN_OR_RETURN(const File* file, Open(path));
  return file->named ? file->named->names() : std::vector<std::string>();
}

absl::StatusOr<Array> TensorReader::Read(const std::string& path, const std::string& name) {
  const auto [file_path, picked] = Split(path);
  NORMD_ASSIGN_OR_RETURN(const File* file, Open(file_path));
  const auto read = [&, &picked = picked]() -> absl::StatusOr<Array> {
    if (!file->named && picked) return Invalid("this is a .npy file, whose array has no name");
    if (!file->named) return ParseNpy(file->bytes);
    const std::vector<std::string> names = file->named->names();
    const std::string wanted = picked.value_or(names.size() == 1 ? names[0] : name);
    if (std::ranges::count(names, wanted) > 0) return file->named->Read(wanted);
    return Invalid("it has no tensor ", QuoteName(wanted), "; it has ", ListSome(names),
                   ". Pick one as FILE.safetensors:NAME");
  };
  absl::StatusOr<Array> array = read();
  if (!array.ok()) return Blame(file_path, array.status());
  return array;
}

absl::Status CheckOutputName(const std::string& path) {
  if (Split(path).second)
    return Blame(path, Invalid("an output keeps its own name; expected only the file"));
  const std::string ending =
      absl::AsciiStrToLower(std::filesystem::path(path).extension().string());
  for (const char* other : {".csv", ".h5", ".json", ".mat", ".npz", ".parquet", ".pt", ".pth",
                            ".tsv", ".txt", ".xlsx"}) {
    if (ending == other)
      return Blame(
          path,
          Invalid("this would be a .npy file; expected a name that ends in .npy or .safetensors"));
  }
  return absl::OkStatus();
}

absl::Status WriteTensors(const std::string& path,
                          const std::map<std::string, const Array*>& arrays) {
  if (HasSafetensorsName(path)) return WriteFile(path, FormatSafetensors(arrays));
  if (arrays.size() != 1)
    return Blame(path, Invalid(arrays.size(), " outputs have this path; a .npy file holds one"));
  return WriteFile(path, FormatNpy(*arrays.begin()->second));
}

}  // namespace normd::cli
