// Writes a call's outputs, and sees to it that doing so loses nothing.

#include <algorithm>

#include "client/cli/commands.h"
#include "client/files/tensor_files.h"
#include "normd/kernels/status.h"

namespace normd::cli {
namespace {

using Arrays = std::map<std::string, const Array*>;

absl::Status WouldErase(const std::string& path, absl::string_view what) {
  return Blame(path, Invalid("writing this would erase ", what, "; expected another path"));
}

// An output may take the place of the input that it follows from, as y may that of x.
absl::Status CheckInputsSurvive(const Options& options, const std::string& path,
                                const Arrays& arrays) {
  NORMD_RETURN_IF_ERROR(CheckOtherFilesSurvive(options, path));
  const bool has_full_output = std::ranges::any_of(OutputOperands(), [&](Operand output) {
    return IsElementwise(output) && arrays.contains(Name(output));
  });
  for (const Operand input : InputOperands()) {
    if (!IsSameFile(FileOf(options.paths[input]), path)) continue;
    NORMD_ASSIGN_OR_RETURN(const std::vector<std::string> names, TensorReader().Names(path));
    if (names.size() < 2) {
      if (arrays.contains(Name(input)) || (IsElementwise(input) && has_full_output)) continue;
      return WouldErase(path, absl::StrCat("the call's ", Name(input)));
    }
    for (const std::string& name : names) {
      if (!arrays.contains(name)) return WouldErase(path, "its tensor " + QuoteName(name));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckOtherFilesSurvive(const Options& options, const std::string& output) {
  for (const auto* paths : {&options.moments, &options.gradient_sums, &options.settings_files}) {
    for (const std::string& path : *paths) {
      if (IsSameFile(FileOf(path), output)) return WouldErase(output, "an input of this command");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::map<Operand, std::string>> Save(const Options& options,
                                                    const std::map<Operand, Array>& outputs) {
  std::string path_of_rest;
  for (const Operand operand : OutputOperands()) {
    const std::string& path = options.paths[operand];
    if (!path.empty() && !outputs.contains(operand))
      return Invalid("cannot write ", path, ": this call gives no ", Name(operand));
    if (IsMainOutput(operand) && HasSafetensorsName(path)) path_of_rest = path;
  }
  std::map<Operand, std::string> paths;
  std::map<std::string, Arrays> by_path;
  for (const auto& [operand, array] : outputs) {
    std::string path = options.paths[operand].empty() ? path_of_rest : options.paths[operand];
    for (const auto& [other, arrays] : by_path) {
      if (IsSameFile(path, other)) path = other;
    }
    if (!path.empty()) by_path[paths[operand] = path][Name(operand)] = &array;
  }
  std::map<std::string, std::string> files;
  for (const auto& [path, arrays] : by_path) {
    NORMD_RETURN_IF_ERROR(CheckInputsSurvive(options, path, arrays));
    NORMD_ASSIGN_OR_RETURN(files[path], FormatTensors(path, arrays));
  }
  NORMD_RETURN_IF_ERROR(WriteFiles(files));
  return paths;
}

}  // namespace normd::cli
