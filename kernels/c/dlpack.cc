#include "kernels/c/dlpack.h"

#include <algorithm>

#include "kernels/c/device_plan.h"
#include "normd/kernels/status.h"

namespace normd::internal {

DLDataType ToDlpack(DType dtype) {
  const DLDataTypeCode code = InfoOf(dtype).fraction_bits == 0 ? kDLInt
                              : dtype == DType::kBFloat16      ? kDLBfloat
                                                               : kDLFloat;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * SizeOf(dtype)), 1};
}

absl::StatusOr<PlacedTensor> FromDlpack(const DLTensor& tensor, const char* name) {
  const auto* dtype = std::ranges::find_if(kTensorTypes, [&](DType one) {
    return ToDlpack(one).code == tensor.dtype.code && ToDlpack(one).bits == tensor.dtype.bits;
  });
  if (dtype == kTensorTypes.end() || tensor.dtype.lanes != 1) {
    return Invalid(
        name, " has DLPack's type code ", tensor.dtype.code, " with ", tensor.dtype.bits,
        " bits and ", tensor.dtype.lanes,
        " lanes; expected float16, bfloat16, float32, float64, int8, or int64 for lengths");
  }
  if (tensor.ndim < 0 || tensor.ndim > kMaxRank || (tensor.ndim > 0 && tensor.shape == nullptr))
    return Invalid(name, " has ", tensor.ndim, " axes; expected a shape of at most ", kMaxRank);
  const DLDeviceType type = tensor.device.device_type;
  const bool host = type == kDLCPU || type == kDLCUDAHost;
  if (!host && ((type != kDLCUDA && type != kDLCUDAManaged) || tensor.device.device_id < 0)) {
    return Invalid(name, " is on DLPack's device type ", static_cast<int>(type), ", number ",
                   tensor.device.device_id, "; expected the CPU or a CUDA device");
  }
  PlacedTensor placed{{*dtype, Dims(tensor.shape, tensor.shape + tensor.ndim)},
                      host ? kCpu : tensor.device.device_id};
  if (tensor.strides != nullptr)
    placed.spec.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
  if (tensor.data != nullptr) placed.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  return placed;
}

}  // namespace normd::internal
