#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "client/load/report.h"

namespace normd::load {
namespace {

constexpr double kLeft = 80, kRight = 700, kTop = 20, kBottom = 340;

struct Series {
  const char* name;
  double share;
  const char* colour;
};
constexpr std::array<Series, 3> kSeries = {
    {{"p50", 0.5, "#0072b2"}, {"p99", 0.99, "#e69f00"}, {"p99.9", 0.999, "#cc79a7"}}};

std::string Escape(const std::string& text) {
  return absl::StrReplaceAll(text,
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}});
}

double Throughput(const Result& result) {
  return static_cast<double>(result.total.latency.count()) / result.seconds;
}
double LogLatency(const Result& result, double share) {
  return std::log10(std::max(result.total.latency.Quantile(share), 1e-6));
}

std::string Chart(const std::vector<Result>& results) {
  double most = 1;
  double low = 9;
  double high = -9;
  for (const Result& result : results) {
    most = std::max(most, Throughput(result));
    low = std::min(low, std::floor(LogLatency(result, 0.5)));
    high = std::max(high, std::floor(LogLatency(result, 0.999)) + 1);
  }
  double step = std::pow(10, std::floor(std::log10(most)));
  if (most / step < 3) step /= 2;
  const int ticks = static_cast<int>(most / step) + 1;
  const auto x = [&](double rate) { return kLeft + (kRight - kLeft) * rate / (ticks * step); };
  const auto y = [&](double log) {
    return kBottom - (kBottom - kTop) * (log - low) / (high - low);
  };

  std::string svg =
      R"(<svg viewBox="0 0 780 390" role="img" aria-label="Latency against throughput">)";
  for (int i = 0; i <= ticks; ++i) {
    absl::StrAppendFormat(
        &svg,
        R"(<path class="grid" d="M%.1f %gV%g"/><text x="%.1f" y="%g" text-anchor="middle">%g</text>)",
        x(i * step), kTop, kBottom, x(i * step), kBottom + 18, i * step);
  }
  for (auto log = static_cast<int>(low); log <= high; ++log) {
    absl::StrAppendFormat(
        &svg,
        R"(<path class="grid" d="M%g %.1fH%g"/><text x="%g" y="%.1f" text-anchor="end">%g ms</text>)",
        kLeft, y(log), kRight, kLeft - 8, y(log) + 4, std::pow(10, log + 3));
  }
  absl::StrAppendFormat(&svg, R"(<text x="%g" y="382" text-anchor="middle">calls a second</text>)",
                        (kLeft + kRight) / 2);
  double legend = kTop + 60;
  for (const Series& series : kSeries) {
    std::string points;
    for (const Result& result : results) {
      const double across = x(Throughput(result));
      const double down = y(LogLatency(result, series.share));
      absl::StrAppendFormat(&points, "%.1f,%.1f ", across, down);
      absl::StrAppendFormat(&svg, R"(<circle cx="%.1f" cy="%.1f" r="4" fill="%s"/>)", across, down,
                            series.colour);
    }
    absl::StrAppendFormat(
        &svg,
        R"(<polyline points="%s" fill="none" stroke="%s" stroke-width="2"/><text x="%g" y="%g" fill="%s">%s</text>)",
        points, series.colour, kRight + 12, legend -= 18, series.colour, series.name);
  }
  for (const Result& result : results) {
    absl::StrAppendFormat(&svg, R"(<text x="%.1f" y="%.1f" text-anchor="middle">%d %s</text>)",
                          x(Throughput(result)), y(LogLatency(result, 0.999)) - 9,
                          result.settings.callers,
                          result.settings.callers == 1 ? "caller" : "callers");
  }
  return svg + "</svg>";
}

}  // namespace

std::string FormatHtml(const Setup& setup, const std::vector<Result>& results) {
  std::string page = absl::StrCat(
      R"(<!doctype html><html lang="en"><meta charset="utf-8"><title>normctl bench</title><style>)"
      "body{font:15px system-ui,sans-serif;max-width:60rem;margin:2rem auto;padding:0 1rem}"
      "svg{font-size:13px}.grid{stroke:#ddd}pre{background:#f5f5f5;padding:1rem;overflow:auto}"
      "</style><h1>normctl bench</h1><pre>",
      Escape(FormatText(setup)), "</pre>", Chart(results));
  for (const Result& result : results)
    absl::StrAppend(&page, "<pre>", Escape(FormatText(result)), "</pre>");
  return page + "</html>\n";
}

}  // namespace normd::load
