#include "client/files/npz.h"

#include <zip.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"
#include "client/files/npy.h"
#include "normd/kernels/status.h"

namespace normd::cli {

absl::StatusOr<Npz> Npz::Parse(std::string_view file) {
  zip_error_t error;
  zip_error_init(&error);
  const absl::Cleanup finisher = [&error] { zip_error_fini(&error); };
  zip_source_t* source = zip_source_buffer_create(file.data(), file.size(), 0, &error);
  zip_t* archive = source == nullptr ? nullptr : zip_open_from_source(source, ZIP_RDONLY, &error);
  if (archive == nullptr) {
    zip_source_free(source);
    return Invalid("this .npz file is damaged or cut short: ", zip_error_strerror(&error));
  }
  Npz parsed;
  parsed.archive_.reset(archive, zip_discard);
  for (int64_t i = 0; i < zip_get_num_entries(archive, 0); ++i) {
    const char* member = zip_get_name(archive, i, 0);
    absl::string_view name = member == nullptr ? "" : member;
    if (!absl::ConsumeSuffix(&name, ".npy")) {
      return Invalid("this zip archive holds ", QuoteName(std::string(name)),
                     "; expected only .npy files, as numpy.savez writes");
    }
    if (!parsed.indices_.emplace(name, i).second)
      return Invalid("it has two arrays named ", QuoteName(std::string(name)));
  }
  return parsed;
}

std::vector<std::string> Npz::names() const {
  std::vector<std::string> names;
  names.reserve(indices_.size());
  for (const auto& [name, index] : indices_) names.push_back(name);
  return names;
}

absl::StatusOr<Array> Npz::Read(const std::string& name) {
  const auto blame = [&](absl::string_view cause) {
    return Invalid("array ", QuoteName(name), ": ", cause);
  };
  const uint64_t index = indices_.at(name);
  zip_stat_t facts;
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> member(
      zip_fopen_index(archive_.get(), index, 0), zip_fclose);
  if (!member || zip_stat_index(archive_.get(), index, 0, &facts) != 0)
    return blame(zip_strerror(archive_.get()));
  if (facts.comp_method != ZIP_CM_STORE) {
    if (facts.size > kMostInflatedBytes - inflated_bytes_) {
      return blame(absl::StrCat("it inflates to ", facts.size,
                                " bytes; the arrays of one file may inflate to ",
                                kMostInflatedBytes, " together, so save it with numpy.savez"));
    }
    inflated_bytes_ += facts.size;
  }
  // The stated size may be false, so memory is taken only as bytes come.
  std::string bytes;
  std::string piece(size_t{1} << 16, 0);
  while (const int64_t count = zip_fread(member.get(), piece.data(), piece.size())) {
    if (count < 0) return blame(zip_file_strerror(member.get()));
    if (bytes.append(piece, 0, count).size() > facts.size)
      return blame("it is longer than the archive says");
  }
  absl::StatusOr<Array> array = ParseNpy(bytes);
  return array.ok() ? std::move(array) : blame(array.status().message());
}

}  // namespace normd::cli
