#include "server/security/tokens.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "normd/kernels/status.h"

namespace normd::security {
namespace {

// Comparing digests also hides a token's length.
std::array<unsigned char, 32> Digest(absl::string_view token) {
  std::array<unsigned char, 32> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

}  // namespace

Tokens::Tokens(const std::string& path)
    : file_("tokens", {path}, [this](const auto& contents) { return Accept(contents[0]); }) {}

absl::StatusOr<std::unique_ptr<Tokens>> Tokens::Open(const std::string& path) {
  std::unique_ptr<Tokens> tokens(new Tokens(path));
  NORMD_RETURN_IF_ERROR(tokens->file_.Load());
  return tokens;
}

// No error may quote the file.
absl::Status Tokens::Accept(const std::string& text) {
  auto entries = std::make_shared<std::vector<Entry>>();
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t\r"), absl::SkipEmpty());
    if (words.empty() || words[0][0] == '#') continue;
    if (words.size() > 2)
      return Invalid("line ", number, " of --token-file has ", words.size(),
                     " words; expected IDENTITY TOKEN, or a token alone");
    Entry entry{Digest(words.back()), words[0]};
    for (const Entry& other : *entries) {
      if (other.digest == entry.digest)
        return Invalid("line ", number, " of --token-file repeats a token");
    }
    if (words.size() == 1) {
      // A name that survives reordering the file, and does not give the token away.
      const auto name = Digest("identity " + words[0]);
      entry.identity = absl::BytesToHexString({reinterpret_cast<const char*>(name.data()), 6});
    }
    entries->push_back(std::move(entry));
  }
  if (entries->empty()) return Invalid("--token-file has no tokens");
  const MutexLock lock(mutex_);
  entries_ = std::move(entries);
  return absl::OkStatus();
}

absl::StatusOr<std::string> Tokens::Identify(std::string_view header) const {
  constexpr absl::string_view kScheme = "Bearer ";
  const absl::string_view text(header.data(), header.size());
  if (!absl::StartsWithIgnoreCase(text, kScheme))
    return absl::UnauthenticatedError(
        "the call has no token; expected the header 'authorization: Bearer TOKEN'");
  const auto digest = Digest(text.substr(kScheme.size()));
  std::shared_ptr<const std::vector<Entry>> entries;
  {
    const MutexLock lock(mutex_);
    entries = entries_;
  }
  const Entry* match = nullptr;
  for (const Entry& entry : *entries) {
    if (CRYPTO_memcmp(entry.digest.data(), digest.data(), digest.size()) == 0) match = &entry;
  }
  if (match == nullptr) return absl::UnauthenticatedError("the token is not one of this server's");
  return match->identity;
}

}  // namespace normd::security
