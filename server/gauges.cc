#include "server/gauges.h"

#include <unistd.h>

#include <fstream>
#include <set>

namespace normd {

std::vector<Metrics::Gauge> SampleGauges(const rpc::Backend& backend,
                                         const rpc::Connections& connections,
                                         const security::Tls* tls, bool ready, const Nvml& nvml) {
  std::vector<Metrics::Gauge> gauges;
  const auto add = [&](const char* name, const char* help, auto value,
                       std::map<std::string, std::string> labels = {}) {
    gauges.push_back({name, help, static_cast<double>(value), std::move(labels)});
  };
  const engine::Engine& engine = backend.engine;
  const engine::Storage& storage = engine.storage();
  add("normd_ready", "1 while calls are welcome.", ready);
  add("normd_queued_bytes", "Input bytes of the calls that are waiting or running.",
      engine.queued().used());
  add("normd_inflight_bytes", "Input and output bytes of calls whose replies are not yet read.",
      engine.inflight().used());
  add("normd_waiting_calls", "Calls that wait for an arrival slot.", backend.gate.waiting());
  add("normd_streams", "Open call streams, uploads and downloads.", backend.streams.used());
  add("normd_handles", "Resident tensors.", storage.residents().handles());
  add("normd_resident_bytes", "The memory of resident tensors.", storage.residents().bytes());
  add("normd_resident_capacity_bytes", "Their quota, on all devices together.",
      engine.options().store.max_resident_bytes * engine.devices().size());
  add("normd_regions", "Registered regions.", storage.regions().count());
  add("normd_planning_calls", "Calls that wait for their plan to be made.", engine.planning());
  const rpc::Connections::Counts counts = connections.counts();
  for (const auto& [state, count] :
       {std::pair("anonymous", counts.anonymous), {"authenticated", counts.authenticated}})
    add("normd_connections", "Open connections to --listen.", count, {{"state", state}});
  add("normd_closed_connections_total", "Anonymous connections that were closed to make room.",
      counts.closed_for_room);
  add("normd_dropped_log_lines_total", "Lines that standard error did not take in time.",
      log::DroppedLines());

  std::map<std::string, AmountByIdentity> held = {{"pools", engine.pool_bytes()}};
  engine.queued().AddHolders(held["queued"]);
  engine.inflight().AddHolders(held["inflight"]);
  storage.regions().bytes().AddHolders(held["regions"]);
  for (const device::Device* device : engine.devices()) {
    const Budget& resident = storage.residents().bytes_on(*device);
    resident.AddHolders(held["resident"]);
    add("normd_device_resident_bytes", "The memory of one device's resident tensors.",
        resident.used(), {{"device", device->name}});
  }
  for (const auto& [memory, amounts] : held) {
    for (const auto& [identity, bytes] : amounts) {
      add("normd_identity_held_bytes", "What an identity holds of each limit on memory.", bytes,
          {{"identity", backend.metrics.ForIdentity(identity).label()}, {"memory", memory}});
    }
  }

  const auto add_reload = [&](const char* files, bool stale) {
    add("normd_reload_failed", "1 while changed files are refused and their old contents apply.",
        stale, {{"files", files}});
  };
  if (backend.tokens != nullptr) add_reload("tokens", backend.tokens->stale());
  if (tls != nullptr) {
    add_reload("tls", tls->stale());
    add("normd_certificate_expiry_timestamp_seconds",
        "When the first of the certificates in use expires, in Unix time.", tls->expiry());
  }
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
