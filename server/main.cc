#include <pthread.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <csignal>

#include "absl/synchronization/mutex.h"
#include "server/server.h"

namespace {

int Serve(normd::Config config) {
  // Blocked before any thread starts, so that only sigwait sees them.
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) sigaddset(&signals, signal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::ignore = std::signal(SIGPIPE, SIG_IGN);

  config.engine.on_fault = [](const absl::Status& cause) {
    spdlog::critical("{}", std::string(cause.message()));
    kill(getpid(), SIGUSR1);
  };
  const auto server = normd::Server::Start(std::move(config));
  if (!server.ok()) {
    spdlog::error("{}", std::string(server.status().message()));
    return 1;
  }
  spdlog::info("metrics at http://{}/metrics", (*server)->metrics_address());
  spdlog::info("listening on {}", (*server)->address());
  int signal = 0;
  sigwait(&signals, &signal);
  if (signal == SIGUSR1) {
    // Time for the errors to reach callers. Tearing down a failed CUDA context
    // could hang, so nothing is torn down.
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
    _exit(1);
  }
  spdlog::info("stopping");
  return 0;
}

}  // namespace

int main(int argc, char** argv) try {
  // Debian builds Abseil with this on, which slows every lock inside gRPC.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  auto flags = normd::ParseFlags(argc, argv);
  if (const int* exit_code = std::get_if<int>(&flags)) return *exit_code;
  spdlog::set_default_logger(spdlog::stderr_logger_mt("normd"));
  return Serve(std::get<normd::Config>(std::move(flags)));
} catch (const std::exception& error) {
  spdlog::critical("{}", error.what());
  return 1;
}
