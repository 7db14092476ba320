#ifndef SERVER_CONFIG_H_
#define SERVER_CONFIG_H_

#include <string>
#include <variant>
#include <vector>

#include "server/device/device.h"
#include "server/engine/options.h"
#include "server/rpc/arrival_gate.h"
#include "server/rpc/options.h"
#include "server/security/options.h"
#include "server/telemetry/log.h"

namespace normd {

struct Config {
  std::string listen = "127.0.0.1:50051";
  std::string metrics_listen = "127.0.0.1:9464";
  std::string health_listen;
  std::string devices = "auto";
  device::DeviceOptions device;
  engine::Options engine;
  rpc::ArrivalGate::Options arrival;
  rpc::Options rpc;
  security::Options security;
  size_t grpc_memory_bytes = 0;  // 0 follows from the other limits.
  int rpc_threads = 0;           // 0 follows from the cores.
  Duration drain_delay{};
  Duration drain_timeout = std::chrono::seconds(5);
  Duration max_connection_age{};  // 0 is none.
  Duration stall_timeout = std::chrono::seconds(30);
  bool reflection = true;
  bool log_json = false;
  log::Level log_level = log::Level::info;
  // The variables that start with NORMD_ and set no flag, for the log.
  std::vector<std::string> unknown_variables;

  // The seam through which tests bring devices of their own.
  std::function<absl::StatusOr<device::Selection>(const std::string&, const device::DeviceOptions&)>
      open_devices = device::OpenDevices;
};

// Gives the exit code instead if it has printed help, the version or an error.
std::variant<Config, int> ParseFlags(int argc, char** argv);

}  // namespace normd

#endif  // SERVER_CONFIG_H_
