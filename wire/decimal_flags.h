// For the command lines of the server and of normctl alike.

#ifndef WIRE_DECIMAL_FLAGS_H_
#define WIRE_DECIMAL_FLAGS_H_

#include <CLI/CLI.hpp>
#include <cstdint>
#include <string>

#include "absl/strings/numbers.h"

namespace normd::wire {

// CLI11 would read 010 as octal. This has all the flags so far that take integers read it as ten.
inline void ReadIntegersAsDecimal(CLI::App& app) {
  for (CLI::Option* option : app.get_options()) {
    const std::string type = option->get_type_name();
    if (!type.starts_with("INT") && !type.starts_with("UINT")) continue;
    option->transform([](const std::string& text) {
      int64_t number = 0;
      return absl::SimpleAtoi(text, &number) ? std::to_string(number) : text;
    });
  }
  for (CLI::App* inner : app.get_subcommands([](CLI::App*) { return true; }))
    ReadIntegersAsDecimal(*inner);
}

}  // namespace normd::wire

#endif  // WIRE_DECIMAL_FLAGS_H_
