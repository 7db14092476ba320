#ifndef SERVER_ENGINE_ATTACHMENTS_H_
#define SERVER_ENGINE_ATTACHMENTS_H_

#include <optional>
#include <vector>

#include "server/engine/storage.h"

namespace normd::engine {

// An operand that is a resident tensor, or lies in a region.
struct Attachment {
  Operand operand;
  size_t bytes = 0;
  // Where kernels use it in place. With `file`, the pinned pages if there are any.
  device::Block memory;

  store::RegionPtr region;
  store::SharedFile* file = nullptr;
  size_t offset = 0;  // In the region's file or allocation.
  size_t room = 0;

  // What an input reads, or an output updates.
  store::Residents::EntryPtr entry;
  std::string handle;
  TensorSpec stored;
  // An output that becomes a new resident tensor.
  std::optional<double> ttl_seconds;
  // For such an output, and for one that updates a tensor.
  store::Residents::Draft draft;
};

// A request's attachments, which it holds until the device has finished with them.
// The steps come in the order of the methods.
class Attachments {
 public:
  // Looks up the request's bindings, and completes its spec from them.
  static absl::StatusOr<Attachments> Resolve(Request& request, Storage& storage);
  // Every range against its real size.
  absl::Status Check(const ProblemSpec& spec, const Problem& problem);
  // Takes a place in the quotas for the outputs that stay on the server.
  absl::Status Reserve(const std::string& identity, const Problem& problem,
                       store::Residents& residents);
  // Reads again the tensors that this call updates, now that it is its turn.
  void Refresh(const store::Residents& residents);
  // Gives those outputs their memory, if they have none yet. It may wait for the device.
  absl::Status Allocate(store::Residents& residents);
  absl::Status OpenFiles(bool pinned);
  // Makes the updates, publishes new handles if `publish`, and says in `reply` where outputs are.
  void Commit(const std::string& identity, bool publish, store::Residents& residents, Reply& reply);

  // Null if any device will do.
  const device::Device* home() const { return home_; }
  const std::vector<Attachment>& all() const { return all_; }
  const Attachment* Find(Operand operand) const;
  // The entries that the call updates.
  std::vector<store::Residents::EntryPtr> Updated() const;

 private:
  absl::Status Add(const Binding& binding, const std::string& identity, Storage& storage);
  absl::Status SetHome(device::Device* device, Operand operand);
  absl::Status ReadHandles(Request& request, const store::Residents& residents);
  absl::Status AddUpdates(ProblemSpec& spec);

  std::vector<Attachment> all_;
  device::Device* home_ = nullptr;
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_ATTACHMENTS_H_
