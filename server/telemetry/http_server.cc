#include "server/telemetry/http_server.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace normd {
namespace {

constexpr size_t kMostRequestBytes = 16 << 10;
// This is for the whole exchange, and is Prometheus's own default.
constexpr auto kTimeLimit = std::chrono::seconds(10);

std::string Response(const std::string& request, const char* status, const std::string& body) {
  return absl::StrCat("HTTP/1.1 ", status, "\r\nAllow: GET, HEAD",
                      "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8",
                      "\r\nContent-Length: ", body.size(), "\r\nConnection: close\r\n\r\n",
                      request.starts_with("HEAD ") ? "" : body);
}

// A request may name its target with a scheme and a host, as it would to a proxy.
absl::string_view PathOf(absl::string_view target) {
  if (absl::StartsWithIgnoreCase(target, "http://"))
    target.remove_prefix(std::min(target.find('/', strlen("http://")), target.size()));
  return absl::StripSuffix(target, "/");
}

}  // namespace

HttpServer::HttpServer(Listening listening, std::function<std::string()> page)
    : listening_(std::move(listening)),
      page_(std::move(page)),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

void HttpServer::Run(const std::stop_token& stop) {
  // This wakes the poll below.
  const std::stop_callback wake(stop, [this] { shutdown(listening_.sockets[0].get(), SHUT_RDWR); });
  while (!stop.stop_requested()) {
    std::vector<pollfd> sockets;
    sockets.reserve(clients_.size() + listening_.sockets.size());
    for (const Client& client : clients_)
      sockets.push_back(
          {client.socket.get(), static_cast<int16_t>(client.response.empty() ? POLLIN : POLLOUT)});
    for (const FileHandle& socket : listening_.sockets) sockets.push_back({socket.get(), POLLIN});
    bool well = poll(sockets.data(), sockets.size(), 500) >= 0;
    auto polled = sockets.begin();
    for (auto client = clients_.begin(); client != clients_.end(); ++polled) {
      const bool open = Now() < client->deadline && (polled->revents == 0 || Serve(*client));
      client = open ? std::next(client) : clients_.erase(client);
    }
    for (; polled != sockets.end(); ++polled) {
      if (polled->revents == 0) continue;
      if (clients_.size() == kMostConnections) clients_.pop_front();
      FileHandle socket(accept4(polled->fd, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
      well &= socket.get() >= 0;
      if (socket.get() >= 0) clients_.push_back({std::move(socket), Now() + kTimeLimit});
    }
    // Descriptors have run out, and the loop would spin until some come free.
    if (!well) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

bool HttpServer::Serve(Client& client) const {
  if (client.response.empty()) {
    std::array<char, 4096> buffer{};
    const ssize_t got = recv(client.socket.get(), buffer.data(), buffer.size(), 0);
    if (got <= 0) return got < 0 && errno == EAGAIN;
    client.request.append(buffer.data(), got);
    client.response = Respond(client.request);
    if (client.response.empty()) return true;
  }
  const ssize_t sent =
      send(client.socket.get(), client.response.data(), client.response.size(), MSG_NOSIGNAL);
  if (sent < 0) return errno == EAGAIN;
  return !client.response.erase(0, sent).empty();
}

// The result is empty while the request is incomplete.
std::string HttpServer::Respond(const std::string& request) const {
  if (request.size() > kMostRequestBytes)
    return Response(request, "431 Request Header Fields Too Large", "the request is over 16 KiB\n");
  if (!absl::StrContains(request, "\n\r\n") && !absl::StrContains(request, "\n\n")) return "";
  const std::vector<absl::string_view> words =
      absl::StrSplit(request, absl::MaxSplits(absl::ByAnyChar(" ?"), 2));
  if (words[0] != "GET" && words[0] != "HEAD")
    return Response(request, "405 Method Not Allowed", "expected GET\n");
  if (words.size() < 2 || PathOf(words[1]) != "/metrics")
    return Response(request, "404 Not Found", "expected /metrics\n");
  return Response(request, "200 OK", page_());
}

}  // namespace normd
