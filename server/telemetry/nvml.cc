#include "server/telemetry/nvml.h"

#include <dlfcn.h>

#include <cstdint>

namespace normd {

template <typename... Arguments>
bool Nvml::Call(const char* name, Arguments... arguments) const {
  void* function = library_ ? dlsym(library_.get(), name) : nullptr;
  return function != nullptr &&
         reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

// Loaded by name, so that one binary also starts with no driver.
Nvml::Nvml() : library_(dlopen("libnvidia-ml.so.1", RTLD_NOW), dlclose) {
  if (!Call("nvmlInit_v2")) library_.reset();
}

Nvml::~Nvml() { Call("nvmlShutdown"); }

std::optional<Nvml::Sample> Nvml::Read(const std::string& bus_id) const {
  void* device = nullptr;
  struct {
    uint64_t total, free, used;
  } memory{};
  struct {
    unsigned gpu, memory;
  } percent{};
  if (!Call("nvmlDeviceGetHandleByPciBusId_v2", bus_id.c_str(), &device) ||
      !Call("nvmlDeviceGetMemoryInfo", device, &memory))
    return std::nullopt;
  Sample sample{static_cast<double>(memory.used), static_cast<double>(memory.total)};
  if (Call("nvmlDeviceGetUtilizationRates", device, &percent))
    sample.utilization = percent.gpu / 100.0;
  return sample;
}

}  // namespace normd
