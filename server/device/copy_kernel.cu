namespace normd::device {
namespace {

__global__ void Copy(const uint4* from, uint4* to, unsigned count) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = from[i];
}

}  // namespace

const void* CopyKernel() { return reinterpret_cast<const void*>(Copy); }

}  // namespace normd::device
