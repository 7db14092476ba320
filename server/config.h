#ifndef SERVER_CONFIG_H_
#define SERVER_CONFIG_H_

#include <string>
#include <variant>

#include "server/device/device.h"
#include "server/engine/options.h"
#include "server/rpc/arrival_gate.h"

namespace normd {

struct Config {
  std::string listen = "127.0.0.1:50051";
  std::string metrics_listen = "127.0.0.1:9464";
  std::string devices = "auto";
  device::DeviceOptions device;
  engine::Options engine;
  rpc::ArrivalGate::Options arrival;
};

// Gives the exit code instead if it has printed help, the version or an error.
std::variant<Config, int> ParseFlags(int argc, char** argv);

}  // namespace normd

#endif  // SERVER_CONFIG_H_
