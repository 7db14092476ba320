#include "server/base/socket.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "normd/kernels/status.h"

namespace normd {
namespace {

absl::Status LastError() {
  if (errno == EADDRINUSE) return absl::AlreadyExistsError("the port is busy");
  return absl::UnavailableError(errno == EADDRNOTAVAIL ? "the address is not this machine's"
                                                       : std::generic_category().message(errno));
}

absl::StatusOr<FileHandle> Bind(const sockaddr* address, socklen_t length) {
  FileHandle handle(socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (handle.get() < 0) return LastError();
  const int yes = 1;
  const int no = 0;
  setsockopt(handle.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
  if (address->sa_family == AF_INET6)
    setsockopt(handle.get(), IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof(no));
  if (bind(handle.get(), address, length) != 0 || listen(handle.get(), SOMAXCONN) != 0)
    return LastError();
  return handle;
}

absl::Status ListenOnPath(Listening& listening) {
  const std::string& path = listening.path;
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path))
    return absl::UnavailableError("the path is too long");
  path.copy(address.sun_path, path.size());
  const auto* general = reinterpret_cast<const sockaddr*>(&address);
  const FileHandle probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (connect(probe.get(), general, sizeof(address)) == 0)
    return absl::UnavailableError("another server is using it");
  std::error_code ignored;
  if (std::filesystem::is_socket(path, ignored)) std::filesystem::remove(path, ignored);
  if (std::filesystem::exists(path, ignored))
    return absl::UnavailableError("a file of that name is in the way");
  NORMD_ASSIGN_OR_RETURN(FileHandle handle, Bind(general, sizeof(address)));
  listening.sockets.push_back(std::move(handle));
  return absl::OkStatus();
}

absl::Status ListenOnHost(const std::string& name, const std::string& service, Listening& listening,
                          in_port_t& port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(name.c_str(), service.c_str(), &hints, &found))
    return absl::UnavailableError(gai_strerror(error));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> list(found, freeaddrinfo);
  absl::Status failure;
  std::vector<std::string> seen;
  for (; found != nullptr; found = found->ai_next) {
    // Both families have the port at the same offset.
    in_port_t& own_port = reinterpret_cast<sockaddr_in*>(found->ai_addr)->sin_port;
    const std::string bytes(reinterpret_cast<const char*>(found->ai_addr), found->ai_addrlen);
    if (std::ranges::find(seen, bytes) != seen.end()) continue;
    seen.push_back(bytes);
    if (port != 0) own_port = port;
    absl::StatusOr<FileHandle> handle = Bind(found->ai_addr, found->ai_addrlen);
    if (absl::IsAlreadyExists(handle.status())) return handle.status();
    failure.Update(handle.status());
    if (!handle.ok()) continue;
    getsockname(handle->get(), found->ai_addr, &found->ai_addrlen);
    port = own_port;
    listening.sockets.push_back(*std::move(handle));
  }
  return listening.sockets.empty() ? failure : absl::OkStatus();
}

}  // namespace

absl::StatusOr<Listening> Listen(const std::string& address) {
  Listening listening{.address = address};
  absl::Status status;
  if (absl::string_view path = address; absl::ConsumePrefix(&path, "unix:")) {
    listening.path = std::string(absl::StripPrefix(path, "//"));
    status = ListenOnPath(listening);
  } else {
    const size_t colon = address.rfind(':');
    const std::string host = address.substr(0, colon);
    const std::string service = address.substr(colon + 1);
    in_port_t port = 0;
    status = ListenOnHost(host.starts_with('[') ? host.substr(1, host.size() - 2) : host, service,
                          listening, port);
    // This machine has no IPv6.
    if (host == "[::]" && absl::IsUnavailable(status))
      status = ListenOnHost("0.0.0.0", service, listening, port);
    listening.address = absl::StrCat(host, ":", ntohs(port));
  }
  NORMD_RETURN_IF_ERROR(status);
  return listening;
}

bool IsLocal(const std::string& address) {
  const std::string host = address.substr(0, address.rfind(':'));
  in_addr v4{};
  return address.starts_with("unix:") || host == "localhost" || host == "[::1]" ||
         (inet_pton(AF_INET, host.c_str(), &v4) == 1 && ntohl(v4.s_addr) >> 24 == 127);
}

size_t RaiseDescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  return setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : limit.rlim_cur;
}

}  // namespace normd
