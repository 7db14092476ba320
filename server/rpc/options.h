#ifndef SERVER_RPC_OPTIONS_H_
#define SERVER_RPC_OPTIONS_H_

#include "server/base/clock.h"
#include "wire/transport.h"

namespace normd::rpc {

// Limits are described where they are set: server/flags.cc.
struct Options {
  Duration reply_timeout = std::chrono::seconds(30);
  int max_connections = 4096;
  int max_connection_calls = 1024;
  int max_anonymous_calls = 1024;
  Duration slow_call = std::chrono::seconds(1);  // 0 logs none.
  int max_streams = 256;
  int max_stream_calls = 256;
  size_t max_stream_message_bytes = size_t{4} << 20;
  size_t window_bytes = wire::kWindowBytes;
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_OPTIONS_H_
