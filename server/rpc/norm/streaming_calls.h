// The methods that stay open for many messages.

#ifndef SERVER_RPC_NORM_STREAMING_CALLS_H_
#define SERVER_RPC_NORM_STREAMING_CALLS_H_

#include <functional>
#include <memory>

#include "server/rpc/call.h"

namespace normd::rpc {

std::shared_ptr<Call> NewCallStream(const Call::Setting& setting);
std::shared_ptr<Call> NewUpload(const Call::Setting& setting);
std::shared_ptr<Call> NewDownload(const Call::Setting& setting);
// The streams that one factory makes can join each other's calls.
std::function<std::shared_ptr<Call>(const Call::Setting&)> ChunkedStreamFactory();

}  // namespace normd::rpc

#endif  // SERVER_RPC_NORM_STREAMING_CALLS_H_
