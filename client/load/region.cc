#include "client/load/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <random>

#include "absl/strings/str_format.h"
#include "normd/kernels/status.h"

#ifdef NORMD_CUDA_ENABLED
#include "normd/kernels/cuda_status.h"
#endif

namespace normd::load {

Region::Region(client::Client client)
    : client_(std::move(client)),
      name_(absl::StrFormat("normctl-%d-%08x", getpid(), std::random_device()())) {}

Region::~Region() {
  if (registered_) client_.UnregisterRegion(name_).IgnoreError();
}

absl::StatusOr<std::unique_ptr<Region>> Region::Create(const client::Client& client,
                                                       Transport transport,
                                                       const std::string& prefix, size_t bytes) {
  std::unique_ptr<Region> region(new Region(client));
  v1::RegisterRegionRequest request;
  request.set_name(region->name_);
  absl::Status status = transport == Transport::kCudaIpc ? region->AllocateOnGpu(bytes, request)
                                                         : region->MapFile(prefix, bytes, request);
  if (status.ok()) status = client.RegisterRegion(request).status();
  // Both ends have it open, and now nothing is left behind if either is killed.
  if (!region->path_.empty()) unlink(region->path_.c_str());
  NORMD_RETURN_IF_ERROR(status);
  region->registered_ = true;
  return region;
}

absl::Status Region::MapFile(const std::string& prefix, size_t bytes,
                             v1::RegisterRegionRequest& request) {
  const std::string path =
      prefix + (std::filesystem::is_directory(prefix) && !prefix.ends_with('/') ? "/" : "") + name_;
  const auto failure = [&](int error) {
    return Invalid(path, ": ", std::generic_category().message(error));
  };
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0660);
  if (file < 0) return failure(errno);
  path_ = path;
  // A full /dev/shm then fails here, not as a SIGBUS later.
  int error = posix_fallocate(file, 0, static_cast<off_t>(bytes));
  void* start =
      error != 0 ? MAP_FAILED : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (error == 0 && start == MAP_FAILED) error = errno;
  close(file);
  if (error != 0) return failure(error);
  memory_ = {static_cast<char*>(start), [bytes](char* memory) { munmap(memory, bytes); }};
  request.set_shared_memory(path.substr(path.rfind('/') + 1));
  return absl::OkStatus();
}

absl::Status Region::AllocateOnGpu([[maybe_unused]] size_t bytes,
                                   [[maybe_unused]] v1::RegisterRegionRequest& request) {
#ifdef NORMD_CUDA_ENABLED
  void* memory = nullptr;
  NORMD_CUDA(cudaMalloc(&memory, bytes));
  memory_ = {static_cast<char*>(memory), cudaFree};
  cudaIpcMemHandle_t handle{};
  NORMD_CUDA(cudaIpcGetMemHandle(&handle, memory));
  request.set_cuda_ipc_handle(reinterpret_cast<const char*>(&handle), sizeof(handle));
  return absl::OkStatus();
#else
  return absl::FailedPreconditionError("this build has no CUDA");
#endif
}

absl::Status Region::Write(size_t offset, std::string_view data) {
  if (!path_.empty()) data.copy(memory_.get() + offset, data.size());
#ifdef NORMD_CUDA_ENABLED
  if (path_.empty()) {
    NORMD_CUDA(
        cudaMemcpy(memory_.get() + offset, data.data(), data.size(), cudaMemcpyHostToDevice));
    NORMD_CUDA(cudaStreamSynchronize(nullptr));
  }
#endif
  return absl::OkStatus();
}

absl::Status Region::Clear(size_t offset, size_t bytes) {
  copy_.assign(bytes, 0);
  return Write(offset, copy_);
}

absl::StatusOr<std::string_view> Region::Read(size_t offset, size_t bytes) {
  if (!path_.empty()) return std::string_view(memory_.get() + offset, bytes);
  copy_.resize(bytes);
#ifdef NORMD_CUDA_ENABLED
  NORMD_CUDA(cudaMemcpy(copy_.data(), memory_.get() + offset, bytes, cudaMemcpyDeviceToHost));
#endif
  return std::string_view(copy_);
}

}  // namespace normd::load
