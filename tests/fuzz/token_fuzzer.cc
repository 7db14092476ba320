// Any bytes, as a token file. Whatever is accepted must be plain words, and none may start a
// comment.

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "server/security/token_file.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto lines = normd::security::ParseTokenFile({reinterpret_cast<const char*>(data), size});
  if (!lines.ok()) return 0;
  for (const auto& [identity, token] : *lines) {
    if (token.size() < 16 || !std::ranges::all_of(token, absl::ascii_isgraph)) std::abort();
    if (token.starts_with('#') || identity.starts_with('#')) std::abort();
  }
  return 0;
}
