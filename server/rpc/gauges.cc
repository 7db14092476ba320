#include "server/rpc/gauges.h"

#include <unistd.h>

#include <fstream>
#include <set>

namespace normd {

std::vector<Metrics::Gauge> SampleGauges(const rpc::Backend& backend, const security::Tls* tls,
                                         bool ready, const Nvml& nvml) {
  std::vector<Metrics::Gauge> gauges;
  const auto add = [&](const char* name, const char* help, auto value,
                       std::map<std::string, std::string> labels = {}) {
    gauges.push_back({name, help, static_cast<double>(value), std::move(labels)});
  };
  const engine::Engine& engine = backend.engine;
  const engine::Storage& storage = engine.storage();
  add("normd_ready", "1 while calls are welcome.", ready);
  add("normd_queued_bytes", "Input bytes of the calls that are waiting or running.",
      engine.queued_bytes());
  add("normd_inflight_bytes", "Input and output bytes of calls whose replies are not yet read.",
      engine.inflight_bytes());
  add("normd_waiting_calls", "Calls that wait for an arrival slot.", backend.gate.waiting());
  add("normd_streams", "Open call streams, uploads and downloads.", backend.streams.used());
  add("normd_handles", "Resident tensors.", storage.residents().handles());
  add("normd_resident_bytes", "The memory of resident tensors.", storage.residents().bytes());
  add("normd_resident_capacity_bytes", "Their quota.", engine.options().store.max_resident_bytes);
  add("normd_regions", "Registered regions.", storage.regions().count());
  const auto add_reload = [&](const char* files, bool stale) {
    add("normd_reload_failed", "1 while changed files are refused and their old contents apply.",
        stale, {{"files", files}});
  };
  if (backend.tokens != nullptr) add_reload("tokens", backend.tokens->stale());
  if (tls != nullptr) add_reload("tls", tls->stale());
  if (size_t pages = 0; std::ifstream("/proc/self/statm") >> pages >> pages)
    add("process_resident_memory_bytes", "The host memory of the process.",
        pages * sysconf(_SC_PAGESIZE));

  std::set<std::string> gpus;
  for (const device::Device* device : engine.devices()) {
    for (const auto& pool : {device->host_pool, device->device_pool}) {
      if (pool == nullptr) continue;
      const std::map<std::string, std::string> labels = {
          {"device", device->name}, {"pool", pool == device->host_pool ? "host" : "device"}};
      add("normd_memory_used_bytes", "Of a device's pool.", pool->used(), labels);
      add("normd_memory_capacity_bytes", "The size of a device's pool.", pool->capacity(), labels);
    }
    if (device->bus_id.empty() || !gpus.insert(device->bus_id).second) continue;
    const std::optional<Nvml::Sample> gpu = nvml.Read(device->bus_id);
    if (!gpu) continue;
    add("normd_gpu_memory_used_bytes", "By all processes, from NVML.", gpu->used_bytes,
        {{"device", device->name}});
    add("normd_gpu_memory_total_bytes", "From NVML.", gpu->total_bytes, {{"device", device->name}});
    if (gpu->utilization)
      add("normd_gpu_utilization_ratio", "The share of time in which any kernel ran, from NVML.",
          *gpu->utilization, {{"device", device->name}});
  }
  return gauges;
}

}  // namespace normd
