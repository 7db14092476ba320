// The methods that stay open for many messages.

#ifndef SERVER_RPC_NORM_STREAMING_CALLS_H_
#define SERVER_RPC_NORM_STREAMING_CALLS_H_

#include <memory>

#include "server/rpc/call.h"

namespace normd::rpc {

std::shared_ptr<Call> NewCallStream(const Call::Setting& setting);
std::shared_ptr<Call> NewUpload(const Call::Setting& setting);
std::shared_ptr<Call> NewDownload(const Call::Setting& setting);

}  // namespace normd::rpc

#endif  // SERVER_RPC_NORM_STREAMING_CALLS_H_
