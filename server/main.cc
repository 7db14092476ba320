#include <iostream>

#include "server/server.h"
#include "wire/transport.h"

int main(int argc, char** argv) try {
  normd::wire::TuneProcess();
  auto flags = normd::ParseFlags(argc, argv);
  if (const int* exit_code = std::get_if<int>(&flags)) return *exit_code;
  normd::ServeUntilStopped(std::get<normd::Config>(std::move(flags)));
} catch (const std::exception& error) {
  std::cerr << "normd: " << error.what() << '\n';
  return 1;
}
