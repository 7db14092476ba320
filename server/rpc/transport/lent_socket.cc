#include "server/rpc/transport/lent_socket.h"

#include <linux/tcp.h>
#include <netdb.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace normd::rpc {
namespace {

// A Unix socket counts no bytes, but each read lowers its peek offset, which gRPC does not use.
constexpr int kPeekOffset = std::numeric_limits<int>::max();

void ResetPeekOffset(int descriptor) {
  setsockopt(descriptor, SOL_SOCKET, SO_PEEK_OFF, &kPeekOffset, sizeof(kPeekOffset));
}

std::string AddressKey(const sockaddr_in6& peer) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(reinterpret_cast<const sockaddr*>(&peer), sizeof(peer), text.data(), text.size(),
              nullptr, 0, NI_NUMERICHOST);
  const absl::string_view host = absl::StripPrefix(text.data(), "::ffff:");
  return absl::StrCat(host.substr(0, host.find('%')), ":", ntohs(peer.sin6_port));
}

}  // namespace

std::string PeerKey(const std::string& peer) {
  absl::string_view rest = peer;
  if (absl::ConsumePrefix(&rest, "ipv4:") || !absl::ConsumePrefix(&rest, "ipv6:"))
    return std::string(rest);
  // The host is in brackets, which some releases of gRPC escape, and may end with a zone.
  if (!absl::ConsumePrefix(&rest, "%5B")) absl::ConsumePrefix(&rest, "[");
  return absl::StrCat(rest.substr(0, rest.find_first_of("%]")), rest.substr(rest.rfind(':')));
}

LentSocket::LentSocket(int descriptor) : descriptor_(descriptor) {
  struct stat status{};
  if (fstat(descriptor, &status) == 0) inode_ = status.st_ino;
  sockaddr_in6 peer{};
  socklen_t length = sizeof(peer);
  getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &length);
  is_unix_ = peer.sin6_family == AF_UNIX;
  if (is_unix_) ResetPeekOffset(descriptor);
  key_ = is_unix_ ? absl::StrCat("fd:", descriptor) : AddressKey(peer);
}

bool LentSocket::IsOpen() const {
  struct stat status{};
  return fstat(descriptor_, &status) == 0 && S_ISSOCK(status.st_mode) && status.st_ino == inode_;
}

std::optional<int64_t> LentSocket::BytesRead() {
  int offset = kPeekOffset;
  tcp_info info{};
  int unread = 0;
  if (socklen_t length = is_unix_ ? sizeof(offset) : sizeof(info); is_unix_) {
    getsockopt(descriptor_, SOL_SOCKET, SO_PEEK_OFF, &offset, &length);
  } else {
    getsockopt(descriptor_, IPPROTO_TCP, TCP_INFO, &info, &length);
    unread = UnreadBytes();
  }
  if (!IsOpen()) return std::nullopt;
  if (!is_unix_)
    return std::max<int64_t>(static_cast<int64_t>(info.tcpi_bytes_received) - unread, 0);
  if (offset < 0) return 0;
  const int64_t read = read_before_ + kPeekOffset - offset;
  if (offset < kPeekOffset / 2) {
    ResetPeekOffset(descriptor_);
    read_before_ = read;
  }
  return read;
}

int64_t LentSocket::BytesDelivered() const {
  tcp_info info{};
  socklen_t length = sizeof(info);
  getsockopt(descriptor_, IPPROTO_TCP, TCP_INFO, &info, &length);
  return static_cast<int64_t>(info.tcpi_bytes_acked);
}

int LentSocket::UnreadBytes() const {
  int unread = 0;
  return ioctl(descriptor_, FIONREAD, &unread) == 0 ? unread : 0;
}

void LentSocket::Shutdown() const {
  if (IsOpen()) shutdown(descriptor_, SHUT_RDWR);
}

}  // namespace normd::rpc
