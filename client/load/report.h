#ifndef CLIENT_LOAD_REPORT_H_
#define CLIENT_LOAD_REPORT_H_

#include <string>
#include <vector>

#include "client/load/runner.h"

namespace normd::load {

// What a load test runs, and what it runs on.
struct Setup {
  std::string address;
  // This is empty if the server did not say.
  v1::GetServerInfoResponse server;
  const std::vector<Item>& items;
};

std::string FormatText(const Setup& setup);
std::string FormatText(const Result& result);
// The last run's figures, and all of them under "runs".
std::string FormatJson(const Setup& setup, const std::vector<Result>& results);
// One page that needs nothing else, with latency against throughput.
std::string FormatHtml(const Setup& setup, const std::vector<Result>& results);

}  // namespace normd::load

#endif  // CLIENT_LOAD_REPORT_H_
