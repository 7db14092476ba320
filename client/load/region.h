#ifndef CLIENT_LOAD_REGION_H_
#define CLIENT_LOAD_REGION_H_

#include <memory>
#include <string>

#include "client/load/workload.h"
#include "normd/client/client.h"

namespace normd::load {

// Memory of this process that is registered with the server for as long as this lives.
class Region {
 public:
  // `prefix` is the server's --allow-shared-memory.
  static absl::StatusOr<std::unique_ptr<Region>> Create(const client::Client& client,
                                                        Transport transport,
                                                        const std::string& prefix, size_t bytes);
  ~Region();

  const std::string& name() const { return name_; }
  absl::Status Write(size_t offset, std::string_view data);
  absl::Status Clear(size_t offset, size_t bytes);
  // Valid until the next Read.
  absl::StatusOr<std::string_view> Read(size_t offset, size_t bytes);

 private:
  explicit Region(client::Client client);

  absl::Status MapFile(const std::string& prefix, size_t bytes, v1::RegisterRegionRequest& request);
  absl::Status AllocateOnGpu(size_t bytes, v1::RegisterRegionRequest& request);

  const client::Client client_;
  const std::string name_;
  std::shared_ptr<char> memory_;
  std::string path_;  // Empty for a GPU's memory.
  std::string copy_;
  bool registered_ = false;
};

}  // namespace normd::load

#endif  // CLIENT_LOAD_REGION_H_
