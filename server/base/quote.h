#ifndef SERVER_BASE_QUOTE_H_
#define SERVER_BASE_QUOTE_H_

#include <string>
#include <string_view>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace normd {

// A caller's text, made safe and short enough for an error message.
inline std::string Quote(std::string_view text) {
  constexpr size_t kMost = 128;
  return absl::StrCat("\"", absl::CHexEscape(std::string(text.substr(0, kMost))),
                      text.size() > kMost ? "...\"" : "\"");
}

}  // namespace normd

#endif  // SERVER_BASE_QUOTE_H_
