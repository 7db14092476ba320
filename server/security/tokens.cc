#include "server/security/tokens.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "normd/kernels/status.h"
#include "server/security/token_file.h"

namespace normd::security {
namespace {

// Comparing digests also hides a token's length.
std::array<unsigned char, 32> Digest(absl::string_view token) {
  std::array<unsigned char, 32> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

// A name that survives reordering the file, and does not give the token away.
std::string IdentityOf(const std::string& token) {
  const auto name = Digest("identity " + token);
  return absl::BytesToHexString({reinterpret_cast<const char*>(name.data()), 6});
}

}  // namespace

Tokens::Tokens(const std::string& path)
    : file_("tokens", {path}, [this](const auto& contents) { return Accept(contents[0]); }) {}

absl::StatusOr<std::unique_ptr<Tokens>> Tokens::Open(const std::string& path) {
  std::unique_ptr<Tokens> tokens(new Tokens(path));
  NORMD_RETURN_IF_ERROR(tokens->file_.Load());
  return tokens;
}

absl::Status Tokens::Accept(const std::string& text) {
  NORMD_ASSIGN_OR_RETURN(const std::vector<TokenLine> lines, ParseTokenFile(text));
  auto entries = std::make_shared<std::vector<Entry>>();
  for (const TokenLine& line : lines) {
    entries->push_back(
        {Digest(line.token), line.identity.empty() ? IdentityOf(line.token) : line.identity});
  }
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
