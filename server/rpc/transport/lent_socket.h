#ifndef SERVER_RPC_TRANSPORT_LENT_SOCKET_H_
#define SERVER_RPC_TRANSPORT_LENT_SOCKET_H_

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>

namespace normd::rpc {

// A connection's socket, which gRPC owns and closes without notice. Its number may then go to
// another file, so each use checks that the number still names this socket.
class LentSocket {
 public:
  // Call this before gRPC has the socket.
  explicit LentSocket(int descriptor);

  int descriptor() const { return descriptor_; }
  // As PeerKey gives it for the calls on this socket.
  const std::string& key() const { return key_; }

  // The bytes that gRPC has read so far, or nothing if it has closed the socket. One thread at a
  // time may ask. This stays 0 on a kernel that does not count them.
  std::optional<int64_t> BytesRead();
  // The bytes that a TCP peer has acknowledged.
  int64_t BytesDelivered() const;
  int UnreadBytes() const;
  // Ends the connection, so that gRPC closes it.
  void Shutdown() const;

 private:
  bool IsOpen() const;

  const int descriptor_;
  ino_t inode_ = 0;
  bool is_unix_ = false;
  std::string key_;
  int64_t read_before_ = 0;
};

// The same for all calls on one connection, given gRPC's name for their peer.
std::string PeerKey(const std::string& peer);

}  // namespace normd::rpc

#endif  // SERVER_RPC_TRANSPORT_LENT_SOCKET_H_
