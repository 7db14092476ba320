#include "client/files/tensor_files.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "client/files/npy.h"
#include "normd/kernels/status.h"

namespace normd::cli {
namespace {

// The file, and the name that follows it if there is one.
std::pair<std::string, std::optional<std::string>> Split(const std::string& path) {
  for (const std::string_view ending : {".safetensors:", ".npz:"}) {
    const size_t at = absl::AsciiStrToLower(path).find(ending);
    if (at != std::string::npos)
      return {path.substr(0, at + ending.size() - 1), path.substr(at + ending.size())};
  }
  return {path, std::nullopt};
}

// Whether a tensor's name, such as norm1.bias, says that it is something other than this input.
bool IsNamedForAnother(const std::string& name, Operand input) {
  static const std::map<std::string, std::string> synonyms = {{"weight", "scale"},
                                                              {"gamma", "scale"},
                                                              {"beta", "bias"},
                                                              {"running_var", "running_variance"}};
  std::string last = name.substr(name.rfind('.') + 1);
  if (synonyms.contains(last)) last = synonyms.at(last);
  return last != Name(input) && std::ranges::any_of(AllOperands(), [&](Operand other) {
           // One call's y is often the next one's x or residual.
           const bool chained = !IsInput(other) && IsElementwise(other) && IsElementwise(input);
           return last == Name(other) && !chained;
         });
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

std::string FileOf(const std::string& path) { return Split(path).first; }

bool HasSafetensorsName(const std::string& path) {
  return absl::AsciiStrToLower(path).ends_with(".safetensors");
}

std::vector<std::string> TensorReader::File::names() const {
  if (safetensors) return safetensors->names();
  return npz ? npz->names() : std::vector<std::string>();
}

absl::StatusOr<TensorReader::File*> TensorReader::Open(const std::string& path) {
  if (const auto found = files_.find(path); found != files_.end()) return &found->second;
  File file;
  NORMD_ASSIGN_OR_RETURN(file.mapped, MapFile(path));
  const std::string_view bytes = file.mapped.bytes;
  // The bytes decide, because a pipe has no name to go by.
  const auto parse = [&]() -> absl::Status {
    if (bytes.starts_with("\x93NUMPY")) return absl::OkStatus();
    if (bytes.starts_with("PK\3\4") || bytes.starts_with("PK\5\6")) {
      NORMD_ASSIGN_OR_RETURN(file.npz, Npz::Parse(bytes));
    } else if (Safetensors::Resembles(bytes) || HasSafetensorsName(path)) {
      NORMD_ASSIGN_OR_RETURN(file.safetensors, Safetensors::Parse(bytes));
    }
    return absl::OkStatus();
  };
  if (const absl::Status status = parse(); !status.ok()) return Blame(path, status);
  return &(files_[path] = std::move(file));
}

absl::StatusOr<std::vector<std::string>> TensorReader::Names(const std::string& path) {
  if (Split(path).second) return std::vector<std::string>();
  NORMD_ASSIGN_OR_RETURN(const File* file, Open(path));
  return file->names();
}

absl::StatusOr<Array> TensorReader::Read(const std::string& path, Operand operand) {
  const auto [file_path, picked] = Split(path);
  NORMD_ASSIGN_OR_RETURN(File * file, Open(file_path));
  const auto read = [&, &picked = picked]() -> absl::StatusOr<Array> {
    if (!file->safetensors && !file->npz) {
      absl::StatusOr<Array> array = ParseNpy(file->mapped.bytes);
      if (array.ok() && picked) return Invalid("this is a .npy file, whose array has no name");
      return array;
    }
    const std::vector<std::string> names = file->names();
    const bool takes_only_one = names.size() == 1 && !IsNamedForAnother(names[0], operand);
    const std::string wanted = picked.value_or(takes_only_one ? names[0] : Name(operand));
    if (std::ranges::count(names, wanted) == 0) {
      return Invalid("it has no tensor ", QuoteName(wanted), "; it has ", ListSome(names),
                     ". Pick one as FILE", file->npz ? ".npz" : ".safetensors", ":NAME");
    }
    return file->npz ? file->npz->Read(wanted) : file->safetensors->Read(wanted);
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
  if (ending.empty() || ending == ".npy" || ending == ".safetensors") return absl::OkStatus();
  return Blame(
      path,
      Invalid("this would be a .npy file; expected a name that ends in .npy or .safetensors"));
}

absl::StatusOr<std::string> FormatTensors(const std::string& path,
                                          const std::map<std::string, const Array*>& arrays) {
  if (HasSafetensorsName(path)) return FormatSafetensors(arrays);
  if (arrays.size() != 1)
    return Blame(path, Invalid(arrays.size(), " outputs have this path; a .npy file holds one"));
  return FormatNpy(*arrays.begin()->second);
}

}  // namespace normd::cli
