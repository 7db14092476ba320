#ifndef SERVER_TELEMETRY_NVML_H_
#define SERVER_TELEMETRY_NVML_H_

#include <memory>
#include <optional>
#include <string>

namespace normd {

// NVIDIA's management library, if this machine has it. Thread-safe.
class Nvml {
 public:
  struct Sample {
    double used_bytes;
    double total_bytes;
    std::optional<double> utilization;  // From 0 to 1; a MIG device has none.
  };

  Nvml();
  ~Nvml();

  std::optional<Sample> Read(const std::string& bus_id) const;

 private:
  template <typename... Arguments>
  bool Call(const char* name, Arguments... arguments) const;

  std::unique_ptr<void, int (*)(void*)> library_;
};

}  // namespace normd

#endif  // SERVER_TELEMETRY_NVML_H_
