#include "server/flag_values.h"

#include <regex>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"

namespace normd::flags {
namespace {

// CLI11's TOML, except that it refuses a line from which CLI11 would silently take only a part.
class ConfigFile : public CLI::ConfigTOML {
 public:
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
      if (item.inputs.size() != 1 || !names.insert(item.name).second) {
        throw CLI::ValidationError("--config", "'" + item.name +
                                                   "' has several values; expected one, in quotes "
                                                   "if it has commas, spaces or brackets");
      }
    }
    return items;
  }
};

}  // namespace

CLI::Validator Address(bool unix_too) {
  return {[unix_too](const std::string& text) -> std::string {
            std::smatch match;
            if (unix_too && text.starts_with("unix:") && text.size() > 5) return "";
            if (std::regex_match(text, match, std::regex(R"(([\w.-]+|\[[\w:.%]+\]):(\d{1,5}))")) &&
                std::stoi(match[2]) <= 65535) {
              return "";
            }
            return "'" + text + "' is not HOST:PORT" + (unix_too ? " or unix:PATH" : "");
          },
          ""};
}

void AddBytes(CLI::App& app, const char* name, size_t& bytes, size_t most, const char* help) {
  const auto parse = [name, &bytes, most](const std::string& text) {
    std::smatch match;
    double number = 0;
    if (std::regex_match(text, match,
                         std::regex(R"(\s*([\d.]+)\s*(([kmgt])i?)?b?\s*)", std::regex::icase)) &&
        absl::SimpleAtod(match.str(1), &number) && match[3].matched)
      number = std::ldexp(
          number,
          10 * (static_cast<int>(std::string("kmgt").find(absl::AsciiStrToLower(match.str(3)))) +
                1));
    if (number < 1024 || number > static_cast<double>(most))
      throw CLI::ValidationError(
          name, absl::StrCat("'", text, "' is not a size from 1KiB to ", most >> 20, "MiB"));
    bytes = static_cast<size_t>(number);
  };
  app.add_option_function<std::string>(name, parse, help)
      ->type_name("BYTES")
      ->default_str(bytes == 0 ? "" : absl::StrCat(bytes >> 20, "MiB"));
}

void AddSeconds(CLI::App& app, const char* name, Duration& duration, const char* help,
                double least) {
  const auto parse = [name, &duration, least](const std::string& text) {
    double seconds = 0;
    if (absl::Duration with_unit; !absl::SimpleAtod(text, &seconds))
      seconds = absl::ParseDuration(text, &with_unit) ? absl::ToDoubleSeconds(with_unit) : -1;
    if (!(seconds >= least && seconds <= 1e6))
      throw CLI::ValidationError(
          name, absl::StrCat("'", text, "' is not a time from ", least, " to 1000000 seconds"));
    duration = FromSeconds(seconds);
  };
  app.add_option_function<std::string>(name, parse, help)
      ->type_name("SECONDS")
      ->default_str(absl::StrCat(Seconds(duration)));
}

void AddCount(CLI::App& app, const char* name, int& count, int least, const char* help, int most) {
  app.add_option(name, count, help)
      ->check(CLI::Range(least, most).description(""))
      ->capture_default_str();
}

void AddOtherSources(CLI::App& app) {
  app.set_config("--config", "",
                 "A file with a line NAME = VALUE for each flag. The command line overrides it, "
                 "and it overrides the environment.")
      ->type_name("FILE")
      ->group("Options");
  app.config_formatter(std::make_shared<ConfigFile>());
  app.allow_config_extras(false);
  for (CLI::Option* option : app.get_options()) {
    if (option == app.get_help_ptr() || option == app.get_version_ptr() ||
        option == app.get_config_ptr())
      continue;
    const std::string variable = "NORMD_" + absl::AsciiStrToUpper(absl::StrReplaceAll(
                                                option->get_lnames()[0], {{"-", "_"}}));
    option->envname(variable);
    // CLI11 takes an empty variable as unset, which could turn a guard off.
    const char* value = std::getenv(variable.c_str());  // NOLINT(concurrency-mt-unsafe)
    if (value != nullptr && *value == 0)
      throw CLI::ValidationError(variable, "it is empty; expected a value, or no variable");
  }
}

// Newer releases of CLI11 pass over a variable whose value fails its flag's check.
void CheckEnvironment(CLI::App& app) {
  for (CLI::Option* option : app.get_options()) {
    const char* value =
        std::getenv(option->get_envname().c_str());  // NOLINT(concurrency-mt-unsafe)
    if (value == nullptr || !option->empty()) continue;
    option->add_result(value);
    option->run_callback();
  }
}

}  // namespace normd::flags
