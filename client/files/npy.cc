#include "client/files/npy.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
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

}  // namespace

absl::StatusOr<Array> ParseNpy(std::string_view file) {
  if (!file.starts_with(kMagic) || file.size() < 12) return Invalid("this is not a .npy file");
  const int version = static_cast<uint8_t>(file[6]);
  if (version < 1 || version > 3)
    return Invalid("its format version is ", version, "; expected 1 to 3");
  const size_t start = version == 1 ? 10 : 12;
  uint32_t length = 0;
  std::memcpy(&length, file.data() + 8, start - 8);
  if (length > file.size() - start) return Invalid("it ends inside its header");
  NORMD_ASSIGN_OR_RETURN(const Header header, ParseHeader({file.data() + start, length}));

  std::string data(file.substr(start + length));
  for (auto at = data.begin(); header.big_endian && data.end() - at >= header.size;
       at += header.size)
    std::reverse(at, at + header.size);
  NORMD_ASSIGN_OR_RETURN(Array array,
                         FromStored({header.family, header.size}, header.shape, std::move(data)));
  if (header.fortran) {
    const Dims reversed =
        TensorSpec{.shape = {header.shape.rbegin(), header.shape.rend()}}.EffectiveStrides();
    array.spec.strides.assign(reversed.rbegin(), reversed.rend());
  }
  return array;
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

}  // namespace normd::cli
