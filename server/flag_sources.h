// The places that flags come from besides the command line: a file, and the environment.

#ifndef SERVER_FLAG_SOURCES_H_
#define SERVER_FLAG_SOURCES_H_

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

namespace normd::flags {

// Lets each flag that has been added come from the environment, or from the file that --config
// names.
void AddOtherSources(CLI::App& app);

// Call it after parsing. It throws if a variable's value is wrong, or if its name seems to be a
// flag's, misspelt. It gives the other variables that start with NORMD_ and set no flag.
std::vector<std::string> CheckEnvironment(CLI::App& app);

}  // namespace normd::flags

#endif  // SERVER_FLAG_SOURCES_H_
