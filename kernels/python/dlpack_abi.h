// The parts of DLPack 1's binary interface that are newer than the distributions' header.

#ifndef KERNELS_PYTHON_DLPACK_ABI_H_
#define KERNELS_PYTHON_DLPACK_ABI_H_

#include <dlpack/dlpack.h>

#include <cstdint>

namespace normd::python {

struct DlpackVersion {
  uint32_t major = 1;
  uint32_t minor = 0;
};

// What a capsule named dltensor_versioned holds.
struct VersionedTensor {
  static constexpr uint64_t kCopied = 2;

  DlpackVersion version;
  void* manager_ctx;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  DLTensor dl_tensor;
};

// What a tensor type's __dlpack_c_exchange_api__ holds. A function gives 0, or else has set
// Python's exception.
struct ExchangeApi {
  DlpackVersion version;
  const void* older_api;
  // These allocate, export and import tensors that have an owner. PyTorch's allocator would not
  // take such a tensor for one of its own, so we do without them.
  void* unused[3];
  int (*describe)(void* object, DLTensor* borrowed);
  int (*current_stream)(DLDeviceType type, int32_t device, void** stream);
};

}  // namespace normd::python

#endif  // KERNELS_PYTHON_DLPACK_ABI_H_
