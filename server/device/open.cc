#include <unistd.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "normd/kernels/status.h"
#include "server/device/device.h"

namespace normd::device {

#ifndef NORMD_CUDA_ENABLED
absl::StatusOr<int> CountGpus() {
  const bool has_gpu = access("/dev/nvidiactl", F_OK) == 0;
  return absl::Status(has_gpu ? absl::StatusCode::kFailedPrecondition : absl::StatusCode::kNotFound,
                      "this build has no CUDA");
}

absl::StatusOr<std::unique_ptr<Device>> OpenGpu(int /*index*/, const DeviceOptions& /*options*/) {
  return CountGpus().status();
}
#endif

absl::StatusOr<Selection> OpenDevices(const std::string& list, const DeviceOptions& options) {
  Selection selection{.reason = "named by --device"};
  std::vector<std::string> names = absl::StrSplit(list, ',');
  if (list == "auto") {
    const absl::StatusOr<int> gpus = CountGpus();
    names.clear();
    for (int i = 0; i < gpus.value_or(0); ++i) names.push_back(absl::StrCat("cuda:", i));
    selection.reason = names.empty() ? absl::StrCat("no GPU: ", gpus.status().message())
                                     : "every GPU that was found";
    selection.gpu_is_unusable = !gpus.ok() && !absl::IsNotFound(gpus.status());
    if (names.empty()) names = {"cpu"};
  }
  for (const std::string& name : names) {
    absl::string_view rest = name;
    int index = 0;
    if (name != "cpu" &&
        !(absl::ConsumePrefix(&rest, "cuda:") && absl::SimpleAtoi(rest, &index) && index >= 0)) {
      return Invalid("--device lists '", name,
                     "'; expected auto alone, or a list of cpu and cuda:N");
    }
    auto device = name == "cpu" ? OpenCpu(options) : OpenGpu(index, options);
    if (!device.ok()) {
      return absl::Status(device.status().code(),
                          absl::StrCat("cannot use ", name, ": ", device.status().message()));
    }
    selection.devices.push_back(*std::move(device));
  }
  return selection;
}

}  // namespace normd::device
