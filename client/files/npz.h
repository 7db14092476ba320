// NumPy's .npz files, which are zip archives of .npy files.

#ifndef CLIENT_FILES_NPZ_H_
#define CLIENT_FILES_NPZ_H_

#include <map>
#include <memory>

#include "client/files/array.h"

struct zip;

namespace normd::cli {

class Npz {
 public:
  // The most that the compressed arrays which are read from one file may inflate to, together.
  static constexpr uint64_t kMostInflatedBytes = uint64_t{2} << 30;

  // `file` must outlive the result.
  static absl::StatusOr<Npz> Parse(std::string_view file);

  std::vector<std::string> names() const;
  // `name` is one of those.
  absl::StatusOr<Array> Read(const std::string& name);

 private:
  std::shared_ptr<zip> archive_;
  std::map<std::string, uint64_t> indices_;
  uint64_t inflated_bytes_ = 0;
};

}  // namespace normd::cli

#endif  // CLIENT_FILES_NPZ_H_
