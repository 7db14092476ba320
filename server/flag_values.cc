#include "server/flag_values.h"

#include <regex>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"

namespace normd::flags {
namespace {

// std::regex recurses for each character, so a long text could overflow the stack.
bool Matches(const std::string& text, const char* pattern, std::smatch& match) {
  return text.size() <= 300 &&
         std::regex_match(text, match, std::regex(pattern, std::regex::icase));
}

}  // namespace

CLI::Validator Address(bool unix_too) {
  return {[unix_too](const std::string& text) -> std::string {
            std::smatch match;
            if (unix_too && text.starts_with("unix:") && text.size() > 5) return "";
            if (Matches(text, R"(([\w.-]+|\[[\w:.%]+\]):(\d{1,5}))", match) &&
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
    if (Matches(text, R"(\s*([\d.]+)\s*(([kmgt])i?)?b?\s*)", match) &&
        absl::SimpleAtod(match.str(1), &number) && match[3].matched)
      number = std::ldexp(
          number,
          10 * (static_cast<int>(std::string("kmgt").find(absl::AsciiStrToLower(match.str(3)))) +
                1));
    if (number < 1024 || number > static_cast<double>(most))
      throw CLI::ValidationError(
          name, absl::StrCat("'", text.substr(0, 100), "' is not a size from 1KiB to ", most >> 20,
                             "MiB"));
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

}  // namespace normd::flags
