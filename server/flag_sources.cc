#include "server/flag_sources.h"

#include <unistd.h>

#include <cstring>
#include <numeric>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "server/base/quote.h"

namespace normd::flags {
namespace {

std::string VariableOf(const std::string& flag) {
  return "NORMD_" + absl::AsciiStrToUpper(absl::StrReplaceAll(flag, {{"-", "_"}}));
}

std::string LettersOf(absl::string_view name) {
  return absl::AsciiStrToLower(absl::StrReplaceAll(name.substr(0, 100), {{"-", ""}, {"_", ""}}));
}

size_t EditDistance(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (letter == b[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

// The flag that `name` is a slip of the hand for, or else nothing.
std::string NearestFlag(const CLI::App& app, absl::string_view name) {
  std::string nearest;
  size_t least = 3;
  for (const CLI::Option* option : app.get_options()) {
    if (option == app.get_help_ptr() || option == app.get_version_ptr()) continue;
    const std::string& flag = option->get_lnames()[0];
    const size_t distance = EditDistance(LettersOf(name), LettersOf(flag));
    if (distance >= least || distance > flag.size() / 3) continue;
    least = distance;
    nearest = flag;
  }
  return nearest;
}

// Passing over one of these would leave the server open. Kubernetes makes variables that end in
// _PORT and the like from the names of Services.
bool NamesAGuard(absl::string_view name) {
  return (absl::StartsWith(name, "TLS") || (absl::StartsWith(name, "TOKEN") && name != "TOKEN")) &&
         !absl::StrContains(name, "_PORT") && !absl::StrContains(name, "_SERVICE_");
}

void RefuseIfMisspelt(const CLI::App& app, const std::string& variable) {
  const absl::string_view name = absl::StripPrefix(variable, "NORMD_");
  const std::string flag = NearestFlag(app, name);
  if (flag.empty() && !NamesAGuard(name)) return;
  const std::string expected = flag.empty()       ? "the variable of a flag that --help lists"
                               : flag == "config" ? "--config on the command line"
                                                  : VariableOf(flag);
  throw CLI::ValidationError(Quote(variable), "it sets no flag; expected " + expected);
}

// CLI11's TOML, except that it refuses a line from which CLI11 would silently take only a part.
class ConfigFile : public CLI::ConfigTOML {
 public:
  explicit ConfigFile(const CLI::App& app) : app_(app) {}

  std::vector<CLI::ConfigItem> from_config(std::istream& file) const override {
    const std::string text(std::istreambuf_iterator<char>(file), {});
    if (text.find('\0') != std::string::npos)
      throw CLI::ValidationError("--config", "the file is not UTF-8");
    std::istringstream lines(
        absl::StrReplaceAll(absl::StripPrefix(text, "\xef\xbb\xbf"), {{"\r", "\n"}}));
    std::vector<CLI::ConfigItem> items = CLI::ConfigTOML::from_config(lines);
    std::set<std::string> names;
    for (const CLI::ConfigItem& item : items) {
      if (!item.parents.empty())
        throw CLI::ValidationError(
            "--config", "'" + item.parents[0] + "' is a section; expected only NAME = VALUE");
      if (app_.get_option_no_throw("--" + item.name) == nullptr) {
        const std::string flag = NearestFlag(app_, item.name);
        throw CLI::ValidationError("--config",
                                   absl::StrCat(Quote(item.name), " is not a setting; expected ",
                                                flag.empty() ? "a name that --help lists" : flag));
      }
      if (item.inputs.size() != 1 || !names.insert(item.name).second) {
        throw CLI::ValidationError("--config", "'" + item.name +
                                                   "' has several values; expected one, in quotes "
                                                   "if it has commas, spaces or brackets");
      }
    }
    return items;
  }

 private:
  const CLI::App& app_;
};

}  // namespace

void AddOtherSources(CLI::App& app) {
  app.set_config("--config", "",
                 "A file with a line NAME = VALUE for each flag. The command line overrides it, "
                 "and it overrides the environment.")
      ->type_name("FILE")
      ->group("Options");
  app.config_formatter(std::make_shared<ConfigFile>(app));
  app.allow_config_extras(false);
  for (CLI::Option* option : app.get_options()) {
    if (option == app.get_help_ptr() || option == app.get_version_ptr() ||
        option == app.get_config_ptr())
      continue;
    const std::string variable = VariableOf(option->get_lnames()[0]);
    option->envname(variable);
    // CLI11 takes an empty variable as unset, which could turn a guard off.
    const char* value = std::getenv(variable.c_str());  // NOLINT(concurrency-mt-unsafe)
    if (value != nullptr && *value == 0)
      throw CLI::ValidationError(variable, "it is empty; expected a value, or no variable");
  }
}

std::vector<std::string> CheckEnvironment(CLI::App& app) {
  std::set<std::string> known;
  for (CLI::Option* option : app.get_options()) {
    known.insert(option->get_envname());
    const char* value =
        std::getenv(option->get_envname().c_str());  // NOLINT(concurrency-mt-unsafe)
    if (value == nullptr || !option->empty()) continue;
    // Newer releases of CLI11 pass over a variable whose value fails its flag's check.
    option->add_result(value);
    option->run_callback();
  }
  std::vector<std::string> unknown;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string variable(*entry, std::strcspn(*entry, "="));
    if (!variable.starts_with("NORMD_") || known.contains(variable)) continue;
    RefuseIfMisspelt(app, variable);
    unknown.push_back(variable);
  }
  return unknown;
}

}  // namespace normd::flags
