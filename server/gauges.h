#ifndef SERVER_GAUGES_H_
#define SERVER_GAUGES_H_

#include <vector>

#include "server/rpc/backend.h"
#include "server/rpc/transport/connections.h"
#include "server/security/tls.h"
#include "server/telemetry/metrics.h"
#include "server/telemetry/nvml.h"

namespace normd {

// The state of the server at this moment.
std::vector<Metrics::Gauge> SampleGauges(const rpc::Backend& backend,
                                         const rpc::Connections& connections,
                                         const security::Tls* tls, bool ready, const Nvml& nvml);

}  // namespace normd

#endif  // SERVER_GAUGES_H_
