#ifndef CLIENT_LOAD_REPORT_H_
#define CLIENT_LOAD_REPORT_H_

#include <string>
#include <vector>

#include "client/load/runner.h"

namespace normd::load {

std::string FormatText(const Result& result);
// The last run's figures, and all of them under "runs".
std::string FormatJson(const std::vector<Result>& results);
// One page that needs nothing else, with latency against throughput.
std::string FormatHtml(const std::string& title, const std::vector<Result>& results);

}  // namespace normd::load

#endif  // CLIENT_LOAD_REPORT_H_
