#include <cuda.h>

#include <array>
#include <cstring>
#include <limits>

#include "absl/strings/escaping.h"
#include "normd/kernels/cuda_status.h"
#include "normd/kernels/status.h"
#include "server/device/cuda_stream.h"

namespace normd::device {
namespace {

using cuda::ToStatus;

// Where resident tensors come from. It grows on demand and keeps what it has, so
// a steady load pays for no allocation. Its blocks keep it alive.
struct Heap {
  Heap() = default;
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;
  ~Heap() {
    if (pool != nullptr) cudaMemPoolDestroy(pool);
  }

  cudaMemPool_t pool = nullptr;
  // Carries no work: a block is freed only once the device is done with it.
  StreamHandle stream{nullptr, cudaStreamDestroy};
};

// The runtime has no call for this, and the driver is not linked.
absl::StatusOr<size_t> SizeOfAllocation(void* start) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  NORMD_CUDA(cudaGetDriverEntryPointByVersion("cuMemGetAddressRange", &function, 12000,
                                              cudaEnableDefault));
#else
  NORMD_CUDA(cudaGetDriverEntryPoint("cuMemGetAddressRange", &function, cudaEnableDefault));
#endif
  const auto address = reinterpret_cast<CUdeviceptr>(start);
  CUdeviceptr base = 0;
  size_t bytes = 0;
  if (function == nullptr || reinterpret_cast<decltype(&cuMemGetAddressRange)>(function)(
                                 &base, &bytes, address) != CUDA_SUCCESS) {
    return absl::InternalError("the driver does not give the allocation's size");
  }
  return bytes - (address - base);
}

class CudaDevice : public Device {
 public:
  CudaDevice(int index, const cuda::DeviceInfo& info, cuda::PlanOptions options)
      : index_(index), info_(info), options_(options) {}

  absl::StatusOr<std::unique_ptr<Kernel>> Plan(const Problem& problem) const override {
    NORMD_ASSIGN_OR_RETURN(cuda::Plan plan,
                           cuda::Plan::Create(problem, info_, std::nullopt, options_));
    return std::make_unique<CudaKernel>(std::move(plan));
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream(bool urgent) override {
    return NewCudaStream(index_, urgent, host_pool);
  }

  absl::Status OpenHeap() {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = index_;
    NORMD_CUDA(cudaMemPoolCreate(&heap_->pool, &properties));
    uint64_t keep = std::numeric_limits<uint64_t>::max();
    NORMD_CUDA(cudaMemPoolSetAttribute(heap_->pool, cudaMemPoolAttrReleaseThreshold, &keep));
    NORMD_ASSIGN_OR_RETURN(heap_->stream, OpenStream(false));
    return absl::OkStatus();
  }

  absl::StatusOr<Block> Allocate(size_t bytes) override {
    NORMD_CUDA(cudaSetDevice(index_));
    void* memory = nullptr;
    if (heap_->stream == nullptr) {
      NORMD_RETURN_IF_ERROR(
          ToStatus(cudaMalloc(&memory, bytes + 1), "allocating a resident tensor"));
      return Block(static_cast<char*>(memory), cudaFree);
    }
    NORMD_RETURN_IF_ERROR(ToStatus(cudaMallocFromPoolAsync(&memory, std::max<size_t>(bytes, 1),
                                                           heap_->pool, heap_->stream.get()),
                                   "allocating a resident tensor"));
    Block block(static_cast<char*>(memory), [heap = heap_, index = index_](char* start) {
      cudaSetDevice(index);
      cudaFreeAsync(start, heap->stream.get());
    });
    NORMD_CUDA(cudaStreamSynchronize(heap_->stream.get()));
    return block;
  }

  Block Pin(const Block& memory, size_t bytes) override {
    if (cudaSetDevice(index_) != cudaSuccess ||
        cudaHostRegister(memory.get(), bytes, cudaHostRegisterPortable) != cudaSuccess) {
      return nullptr;
    }
    return {memory.get(), [memory, index = index_](char* start) {
              cudaSetDevice(index);
              cudaHostUnregister(start);
            }};
  }

  absl::StatusOr<Allocation> Import(std::string_view ipc_handle) override {
    cudaIpcMemHandle_t handle{};
    if (ipc_handle.size() != sizeof(handle))
      return Invalid("cuda_ipc_handle has ", ipc_handle.size(), " bytes; expected ",
                     sizeof(handle));
    std::memcpy(&handle, ipc_handle.data(), sizeof(handle));
    NORMD_CUDA(cudaSetDevice(index_));
    void* memory = nullptr;
    if (const cudaError_t error =
            cudaIpcOpenMemHandle(&memory, handle, cudaIpcMemLazyEnablePeerAccess);
        error != cudaSuccess) {
      return Invalid("cuda_ipc_handle does not open on ", name, ": ", cudaGetErrorString(error));
    }
    const Block block(static_cast<char*>(memory), [index = index_](char* start) {
      cudaSetDevice(index);
      cudaIpcCloseMemHandle(start);
    });
    NORMD_ASSIGN_OR_RETURN(const size_t bytes, SizeOfAllocation(memory));
    return Allocation{block, bytes};
  }

 private:
  const int index_;
  const cuda::DeviceInfo info_;
  const cuda::PlanOptions options_;
  const std::shared_ptr<Heap> heap_ = std::make_shared<Heap>();
};

}  // namespace

absl::StatusOr<int> CountGpus() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
    return absl::NotFoundError("there is no NVIDIA driver");
  if (driver / 1000 < CUDART_VERSION / 1000) {
    const auto version = [](int number) {
      return absl::StrCat(number / 1000, ".", number % 1000 / 10);
    };
    return absl::FailedPreconditionError(absl::StrCat(
        "the NVIDIA driver supports CUDA ", version(driver), ", and this build uses CUDA ",
        version(CUDART_VERSION), "; update the driver, or build with an older CUDA"));
  }
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorNoDevice) return absl::NotFoundError(cudaGetErrorString(error));
  if (error != cudaSuccess) return absl::FailedPreconditionError(cudaGetErrorString(error));
  return count;
}

absl::StatusOr<std::unique_ptr<Device>> OpenGpu(int index, const DeviceOptions& options) {
  NORMD_ASSIGN_OR_RETURN(const int count, CountGpus());
  if (index >= count)
    return absl::NotFoundError(
        absl::StrCat("this machine has ", count, count == 1 ? " GPU" : " GPUs"));
  NORMD_CUDA(cudaSetDevice(index));
  cudaDeviceProp properties{};
  NORMD_CUDA(cudaGetDeviceProperties(&properties, index));
  const absl::StatusOr<cuda::DeviceInfo> info = cuda::Initialize();
  if (!info.ok()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the kernels do not load on compute ", properties.major, ".", properties.minor,
                     "; build with NORMD_CUDA_ARCHS=release (", info.status().message(), ")"));
  }
  auto device = std::make_unique<CudaDevice>(index, *info,
                                             cuda::PlanOptions{.shared_gpu = options.shared_gpu});
  device->name = absl::StrCat("cuda:", index);
  device->description = properties.name;
  device->total_bytes = properties.totalGlobalMem;
  std::array<char, 32> bus_id{};
  NORMD_CUDA(cudaDeviceGetPCIBusId(bus_id.data(), bus_id.size(), index));
  device->bus_id = bus_id.data();
  device->uuid = absl::BytesToHexString({properties.uuid.bytes, sizeof(properties.uuid.bytes)});
  for (const int place : {8, 13, 18, 23}) device->uuid.insert(place, "-");
  if (properties.memoryPoolsSupported != 0) NORMD_RETURN_IF_ERROR(device->OpenHeap());
  void* memory = nullptr;
  NORMD_RETURN_IF_ERROR(
      ToStatus(cudaMalloc(&memory, options.device_bytes), "allocating --device-memory"));
  device->device_pool =
      std::make_shared<Pool>(Block(static_cast<char*>(memory), cudaFree), options.device_bytes);
  NORMD_RETURN_IF_ERROR(
      ToStatus(cudaMallocHost(&memory, options.host_bytes), "pinning --host-memory"));
  device->host_pool =
      std::make_shared<Pool>(Block(static_cast<char*>(memory), cudaFreeHost), options.host_bytes);
  return device;
}

}  // namespace normd::device
