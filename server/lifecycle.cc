// The process around a Server: signals, and how it exits.

#include <pthread.h>
#include <unistd.h>

#include <csignal>

#include "server/server.h"

namespace normd {
namespace {

[[noreturn]] void Exit(int code) {
  log::Flush();
  _exit(code);
}

}  // namespace

void ServeUntilStopped(Config config) {
  // Blocked before any thread starts, so that only sigwait sees them.
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGHUP, SIGINT, SIGTERM}) sigaddset(&signals, signal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::ignore = std::signal(SIGPIPE, SIG_IGN);
  log::Configure(config.log_json, config.log_level);
  log::CaptureLibraries();
  for (const std::string& name : config.unknown_variables)
    log::Warn("ignoring a variable that sets no flag", {{"name", name}});

  // Nothing is ever torn down: a failed CUDA context could hang there, and a
  // healthy one is the kernel's to clean up.
  static std::atomic<bool> failed = false;
  const auto exit_after = [](Duration wait) {
    std::thread([wait] {
      std::this_thread::sleep_for(wait);
      Exit(failed ? 1 : 0);
    }).detach();
  };
  config.engine.on_fault = [exit_after](const absl::Status& cause) {
    log::Write(log::Level::critical, std::string(cause.message()));
    failed = true;
    // Time for the errors to reach callers, and for probes to see them.
    exit_after(std::chrono::seconds(1));
  };
  const Duration drain_limit = config.drain_delay + config.drain_timeout;
  const auto server = Server::Start(std::move(config));
  if (!server.ok()) {
    log::Write(log::Level::err, std::string(server.status().message()));
    Exit(1);
  }
  log::Info("metrics at http://" + (*server)->metrics_address() + "/metrics");
  log::Info("listening on " + (*server)->address());
  for (int signal = 0; sigwait(&signals, &signal) == 0 && signal == SIGHUP;) {
    log::Info("reading the token file and the certificates again");
    (*server)->Reload();
  }
  log::Info("stopping");
  // A kernel that is running cannot be cancelled, and would hold up the drain.
  exit_after(drain_limit + std::chrono::milliseconds(500));
  (*server)->Drain();
  Exit(failed ? 1 : 0);
}

}  // namespace normd
