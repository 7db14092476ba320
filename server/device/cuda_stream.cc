#include "server/device/cuda_stream.h"

#include <algorithm>
#include <array>
#include <thread>

#include "normd/kernels/cuda_status.h"
#include "normd/kernels/status.h"
#include "server/base/clock.h"

namespace normd::device {
namespace {

using cuda::ToStatus;

// Up to here a kernel moves the bytes. It starts sooner than a copy engine, and
// never queues behind another stream's large copy.
constexpr size_t kKernelCopyBytes = size_t{1} << 20;
// Longer copies go in pieces, between which other streams' copies get a turn.
constexpr size_t kChunkBytes = size_t{16} << 20;

const cuda::Plan& PlanOf(const Launch& launch) {
  return static_cast<const CudaKernel*>(launch.kernel)->plan;
}

class CudaStream : public Stream {
 public:
  CudaStream(int index, StreamHandle stream, std::shared_ptr<const Pool> staging)
      : index_(index), stream_(std::move(stream)), staging_(std::move(staging)) {}

  absl::Status Run(const Batch& batch) override {
    NORMD_CUDA(cudaSetDevice(index_));
    absl::Status enqueued = Enqueue(batch);
    // Only a failure of the context shows here too; any other is the calls' own.
    NORMD_RETURN_IF_ERROR(Await());
    if (batch.launches.empty()) return enqueued;
    for (const Launch& launch : batch.launches) launch.failure->Update(enqueued);
    return absl::OkStatus();
  }

 private:
  absl::Status Enqueue(const Batch& batch) const {
    const auto in_table = [&](const Launch& launch) {
      return batch.table.bytes > 0 && launch.kernel->table_bytes > 0;
    };
    int entries = 0;
    for (const Launch& launch : batch.launches) {
      if (!in_table(launch)) continue;
      char* entry = batch.table.host + entries * cuda::Plan::table_entry_bytes();
      *launch.failure = PlanOf(launch).WriteTableEntry(launch.buffers, launch.workspace, entry);
      if (launch.failure->ok()) ++entries;
    }
    cudaStream_t stream = stream_.get();
    for (const Mirror& in : batch.in) NORMD_RETURN_IF_ERROR(Copy(in, cudaMemcpyHostToDevice));
    for (const Mirror& gaps : batch.zeroed)
      NORMD_CUDA(cudaMemsetAsync(gaps.device, 0, gaps.bytes, stream));
    NORMD_RETURN_IF_ERROR(cuda::Plan::LaunchTable(batch.table.device, entries, stream));
    bool any = batch.launches.empty();
    for (const Launch& launch : batch.launches) {
      if (!in_table(launch))
        *launch.failure = PlanOf(launch).Launch(launch.buffers, launch.workspace, stream);
      any |= launch.failure->ok();
    }
    if (!any) return absl::OkStatus();
    for (const Mirror& out : batch.out) NORMD_RETURN_IF_ERROR(Copy(out, cudaMemcpyDeviceToHost));
    return absl::OkStatus();
  }

  absl::Status Copy(const Mirror& mirror, cudaMemcpyKind kind) const {
    if (mirror.bytes == 0) return absl::OkStatus();
    char* from = kind == cudaMemcpyHostToDevice ? mirror.host : mirror.device;
    char* to = kind == cudaMemcpyHostToDevice ? mirror.device : mirror.host;
    const uintptr_t bits =
        reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to) | mirror.bytes;
    if (mirror.bytes <= kKernelCopyBytes && bits % 16 == 0 && staging_->Holds(mirror.host)) {
      constexpr unsigned kThreads = 128;
      auto count = static_cast<unsigned>(mirror.bytes / 16);
      std::array<void*, 3> arguments = {static_cast<void*>(&from), static_cast<void*>(&to), &count};
      return ToStatus(cudaLaunchKernel(CopyKernel(), dim3((count + kThreads - 1) / kThreads),
                                       dim3(kThreads), arguments.data(), 0, stream_.get()),
                      "copy launch");
    }
    for (size_t done = 0; done < mirror.bytes; done += kChunkBytes) {
      NORMD_CUDA(cudaMemcpyAsync(to + done, from + done, std::min(kChunkBytes, mirror.bytes - done),
                                 kind, stream_.get()));
    }
    return absl::OkStatus();
  }

  // Polls: a blocking wait wakes late, and host callbacks never run once the
  // context has failed. Once a nap is small beside the wait so far, it naps.
  absl::Status Await() const {
    const Time patience = Now() + std::chrono::milliseconds(5);
    while (true) {
      const cudaError_t state = cudaStreamQuery(stream_.get());
      if (state != cudaErrorNotReady) return ToStatus(state, "the stream");
      // Each query takes a lock of the driver's, which other streams need to launch.
      for (const Time next = Now() + std::chrono::microseconds(1); Now() < next;) Relax();
      if (Now() > patience) std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }

  const int index_;
  const StreamHandle stream_;
  const std::shared_ptr<const Pool> staging_;
};

}  // namespace

absl::StatusOr<StreamHandle> OpenStream(bool urgent) {
  int lowest = 0;
  int highest = 0;
  NORMD_CUDA(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
  cudaStream_t stream = nullptr;
  NORMD_CUDA(
      cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? highest : lowest));
  return StreamHandle(stream, cudaStreamDestroy);
}

absl::StatusOr<std::unique_ptr<Stream>> NewCudaStream(int index, bool urgent,
                                                      std::shared_ptr<const Pool> staging) {
  NORMD_CUDA(cudaSetDevice(index));
  // Asking about a kernel loads it, so no call has to.
  cudaFuncAttributes attributes{};
  NORMD_CUDA(cudaFuncGetAttributes(&attributes, CopyKernel()));
  NORMD_ASSIGN_OR_RETURN(StreamHandle stream, OpenStream(urgent));
  return std::make_unique<CudaStream>(index, std::move(stream), std::move(staging));
}

}  // namespace normd::device
