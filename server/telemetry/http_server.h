#ifndef SERVER_TELEMETRY_HTTP_SERVER_H_
#define SERVER_TELEMETRY_HTTP_SERVER_H_

#include <functional>
#include <list>
#include <string>
#include <thread>

#include "server/base/clock.h"
#include "server/base/socket.h"

namespace normd {

// Serves /metrics on one thread that never waits for a client. prometheus-cpp's own server gives
// each connection a thread, so a few idle connections would hold up every scrape.
class HttpServer {
 public:
  // Past this, the oldest connection is closed.
  static constexpr size_t kMostConnections = 32;

  HttpServer(Listening listening, std::function<std::string()> page);

 private:
  struct Client {
    FileHandle socket;
    Time deadline;
    std::string request;
    std::string response;
  };

  void Run(const std::stop_token& stop);
  // Returns false once the connection should be closed.
  bool Serve(Client& client) const;
  std::string Respond(const std::string& request) const;

  const Listening listening_;
  const std::function<std::string()> page_;
  std::list<Client> clients_;
  std::jthread thread_;
};

}  // namespace normd

#endif  // SERVER_TELEMETRY_HTTP_SERVER_H_
