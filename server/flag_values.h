// The forms that flags' values take.

#ifndef SERVER_FLAG_VALUES_H_
#define SERVER_FLAG_VALUES_H_

#include <CLI/CLI.hpp>

#include "server/base/clock.h"

namespace normd::flags {

CLI::Validator Address(bool unix_too);
// Takes 1048576, 1024KiB or 1.5GiB.
void AddBytes(CLI::App& app, const char* name, size_t& bytes, size_t most, const char* help);
// Takes 0.5, 500ms or 2m.
void AddSeconds(CLI::App& app, const char* name, Duration& duration, const char* help,
                double least = 0.01);
void AddCount(CLI::App& app, const char* name, int& count, int least, const char* help,
              int most = 4096);

}  // namespace normd::flags

#endif  // SERVER_FLAG_VALUES_H_
