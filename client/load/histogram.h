#ifndef CLIENT_LOAD_HISTOGRAM_H_
#define CLIENT_LOAD_HISTOGRAM_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace normd::load {

// Latencies to within half a percent, in memory that does not grow with the run.
class Histogram {
 public:
  void Add(double seconds) {
    const auto bucket = static_cast<size_t>(std::log(std::max(seconds / kLeast, 1.0)) / kStep);
    if (bucket >= counts_.size()) counts_.resize(bucket + 1);
    ++counts_[bucket];
    ++count_;
    max_ = std::max(max_, seconds);
  }

  void Merge(const Histogram& other) {
    counts_.resize(std::max(counts_.size(), other.counts_.size()));
    for (size_t i = 0; i < other.counts_.size(); ++i) counts_[i] += other.counts_[i];
    count_ += other.count_;
    max_ = std::max(max_, other.max_);
  }

  // The least value that `share` of all are at or under; 0 if there are none.
  double Quantile(double share) const {
    auto rank = static_cast<int64_t>(std::ceil(share * static_cast<double>(count_)));
    for (size_t i = 0; i < counts_.size() && rank < count_; ++i) {
      rank -= counts_[i];
      if (rank <= 0)
        return std::min(max_, kLeast * std::exp((static_cast<double>(i) + 0.5) * kStep));
    }
    return max_;
  }

  int64_t count() const { return count_; }

 private:
  static constexpr double kLeast = 1e-6;
  static constexpr double kStep = 0.01;

  std::vector<int64_t> counts_;
  int64_t count_ = 0;
  double max_ = 0;
};

}  // namespace normd::load

#endif  // CLIENT_LOAD_HISTOGRAM_H_
