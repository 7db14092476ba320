#include "client/files/npy.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <random>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "normd/kernels/elements.h"
#include "normd/kernels/status.h"

namespace normd::cli {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

struct Header {
  char family = 0;  // f, i, u or b.
  int size = 0;
  bool big_endian = false;
  bool fortran = false;
  Dims shape;
};

// The text after `'key':` in the header's dictionary.
absl::string_view ValueOf(absl::string_view header, absl::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  return colon == absl::string_view::npos
             ? ""
             : absl::StripLeadingAsciiWhitespace(header.substr(colon + 1));
}

absl::StatusOr<Header> ParseHeader(absl::string_view text) {
  Header header;
  const absl::string_view descr = ValueOf(text, "descr");
  if (descr.size() >= 5 && descr[4] == descr[0] && (descr[0] == '\'' || descr[0] == '"')) {
    header = {descr[2], descr[3] - '0', descr[1] == '>'};
  }
  const bool known = std::string_view("fiub").find(header.family) != std::string_view::npos &&
                     (header.size == 2 || header.size == 4 || header.size == 8 ||
                      (header.size == 1 && header.family != 'f'));
  if (!known) {
    const absl::string_view code = descr.substr(std::min<size_t>(descr.size(), 1), 8);
    const std::string type = absl::StartsWith(descr, "[")
                                 ? "a record with fields"
                                 : absl::CHexEscape(code.substr(0, code.find_first_of("'\"")));
    return Invalid("its type is ", type,
                   code.size() > 1 && code[1] == 'c' ? ", which is complex" : "",
                   "; expected float16, float32, float64 or integers");
  }
  const absl::string_view order = ValueOf(text, "fortran_order");
  header.fortran = absl::StartsWith(order, "True");
  absl::string_view shape = ValueOf(text, "shape");
  absl::Status damaged = Invalid("its header is damaged");
  if ((!header.fortran && !absl::StartsWith(order, "False")) || !absl::ConsumePrefix(&shape, "(") ||
      !absl::StrContains(shape, ')')) {
    return damaged;
  }
  for (const absl::string_view extent :
       absl::StrSplit(shape.substr(0, shape.find(')')), ',', absl::SkipWhitespace())) {
    // Python 2 wrote long integers with a suffix.
    if (!absl::SimpleAtoi(absl::StripSuffix(extent, "L"), &header.shape.emplace_back()))
      return damaged;
  }
  if (header.shape.empty()) header.shape = {1};
  return header;
}

double IntegerAt(const char* bytes, const Header& header) {
  uint64_t bits = 0;
  std::memcpy(&bits, bytes, header.size);
  const int unused = 64 - 8 * header.size;
  return header.family == 'i' ? static_cast<double>(static_cast<int64_t>(bits << unused) >> unused)
                              : static_cast<double>(bits);
}

DType TypeFor(const Header& header) {
  if (header.family == 'i' && header.size == 1) return DType::kInt8;
  if (header.family != 'f') return header.size <= 2 ? DType::kFloat32 : DType::kFloat64;
  if (header.size == 2) return DType::kFloat16;
  return header.size == 4 ? DType::kFloat32 : DType::kFloat64;
}

absl::Status Blame(const std::string& path, const absl::Status& status) {
  return {status.code(), absl::StrCat(path, ": ", status.message())};
}

absl::Status SystemError(const std::string& path) {
  return Blame(path, Invalid(std::generic_category().message(errno)));
}

}  // namespace

absl::StatusOr<Array> ParseNpy(std::string_view file) {
  if (file.starts_with("PK"))
    return Invalid("this is a .npz or other zip archive; save one array with numpy.save");
  if (!file.starts_with(kMagic) || file.size() < 12) return Invalid("this is not a .npy file");
  const int version = static_cast<uint8_t>(file[6]);
  if (version < 1 || version > 3)
    return Invalid("its format version is ", version, "; expected 1 to 3");
  const size_t start = version == 1 ? 10 : 12;
  uint32_t length = 0;
  std::memcpy(&length, file.data() + 8, start - 8);
  if (length > file.size() - start) return Invalid("it ends inside its header");
  NORMD_ASSIGN_OR_RETURN(const Header header, ParseHeader({file.data() + start, length}));

  NORMD_RETURN_IF_ERROR((TensorSpec{.shape = header.shape}.Validate("the array")));
  Array array{{TypeFor(header), header.shape}, std::string(file.substr(start + length))};
  const int64_t elements = array.spec.Elements();
  if (std::ssize(array.data) != elements * header.size) {
    return Invalid("it has ", array.data.size(), " bytes of data; shape ", ToString(header.shape),
                   " needs ", elements * header.size);
  }
  for (int64_t i = 0; header.big_endian && i < elements; ++i) {
    std::reverse(array.data.begin() + i * header.size, array.data.begin() + (i + 1) * header.size);
  }
  if (header.family != 'f' && array.spec.dtype != DType::kInt8) {
    const std::string integers = std::exchange(array.data, std::string(array.spec.Bytes(), 0));
    for (int64_t i = 0; i < elements; ++i) {
      StoreElement(array.data.data(), array.spec.dtype, i,
                   IntegerAt(&integers[i * header.size], header));
    }
  }
  if (header.fortran) {
    const Dims reversed =
        TensorSpec{.shape = {header.shape.rbegin(), header.shape.rend()}}.EffectiveStrides();
    array.spec.strides.assign(reversed.rbegin(), reversed.rend());
  }
  return array;
}

Array Convert(const Array& array, DType dtype) {
  Array converted{{dtype, array.spec.shape}};
  converted.data.resize(converted.spec.Bytes());
  const int64_t elements = array.spec.Elements();
  for (int64_t i = 0; i < elements; ++i) {
    StoreElement(converted.data.data(), dtype, i,
                 LoadElement(array.data.data(), array.spec.dtype, array.spec.Offset(i)));
  }
  return converted;
}

std::string FormatNpy(const Array& array) {
  const DType dtype = array.spec.dtype == DType::kBFloat16 ? DType::kFloat32 : array.spec.dtype;
  std::string header =
      absl::StrCat("{'descr': '", dtype == DType::kInt8 ? "|i" : "<f", SizeOf(dtype),
                   "', 'fortran_order': False, 'shape': (", absl::StrJoin(array.spec.shape, ", "),
                   array.spec.shape.size() == 1 ? "," : "", "), }");
  // The data starts on a multiple of 64 bytes.
  header.append(63 - (header.size() + 10) % 64, ' ').push_back('\n');
  std::string file(kMagic);
  file += {1, 0, static_cast<char>(header.size() & 0xff), static_cast<char>(header.size() >> 8)};
  const bool as_is = dtype == array.spec.dtype && array.spec.strides.empty();
  return as_is ? file + header + array.data : file + header + Convert(array, dtype).data;
}

absl::StatusOr<Array> Sample(const std::vector<int64_t>& shape, const char* name, unsigned seed) {
  Array array{{DType::kFloat32, {shape.begin(), shape.end()}}};
  NORMD_RETURN_IF_ERROR(array.spec.Validate(name));
  if (array.spec.Bytes() >> 31 != 0)
    return Invalid(name, " is ", ToString(array.spec.shape), "; expected under 2 GiB");
  array.data.resize(array.spec.Bytes());
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(3, 2);
  const int64_t elements = array.spec.Elements();
  for (int64_t i = 0; i < elements; ++i)
    StoreElement(array.data.data(), DType::kFloat32, i, normal(random));
  return array;
}

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  std::ifstream file;
  if (path != "-") file.open(path, std::ios::binary);
  if (!file) return SystemError(path);
  std::ostringstream bytes;
  bytes << (path == "-" ? std::cin.rdbuf() : file.rdbuf());
  return std::move(bytes).str();
}

absl::StatusOr<Array> ReadNpy(const std::string& path) {
  NORMD_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  absl::StatusOr<Array> array = ParseNpy(bytes);
  if (!array.ok()) return Blame(path, array.status());
  return array;
}

absl::Status CheckNpyName(const std::string& path) {
  const std::string ending =
      absl::AsciiStrToLower(std::filesystem::path(path).extension().string());
  for (const char* other : {".csv", ".h5", ".json", ".mat", ".npz", ".parquet", ".pt", ".pth",
                            ".safetensors", ".tsv", ".txt", ".xlsx"}) {
    if (ending == other)
      return Blame(
          path, Invalid("this would be a .npy file; expected a name that does not end in ", other));
  }
  return absl::OkStatus();
}

absl::Status WriteNpy(const std::string& path, const Array& array) {
  return WriteFile(path, FormatNpy(array));
}

absl::Status WriteFile(const std::string& path, const std::string& bytes) {
  if (path == "-")
    return (std::cout << bytes).flush() ? absl::OkStatus() : SystemError("standard output");
  // A device or a pipe, such as /dev/null, must not be renamed over.
  std::error_code ignored;
  const bool in_place = std::filesystem::is_other(path, ignored);
  const std::string partial = in_place ? path : absl::StrCat(path, ".partial-", getpid());
  std::ofstream file(partial, std::ios::binary);
  file << bytes;
  file.close();
  if (file && (in_place || std::rename(partial.c_str(), path.c_str()) == 0))
    return absl::OkStatus();
  absl::Status status = SystemError(path);
  if (!in_place) std::filesystem::remove(partial, ignored);
  return status;
}

}  // namespace normd::cli
