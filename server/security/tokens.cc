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
std::array<unsigned char, 32> DigestOf(absl::string_view token) {
  std::array<unsigned char, 32> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

// A name that survives reordering the file, and does not give the token away.
std::string IdentityOf(const std::string& token) {
  const auto name = DigestOf("identity " + token);
  return absl::BytesToHexString({reinterpret_cast<const char*>(name.data()), 6});
}

}  // namespace

Tokens::Tokens(const std::string& path)
    : file_(
          "tokens", {path}, [this](const auto& contents) { return Accept(contents[0]); },
          [this](const auto& contents) { KeepThoseIn(contents[0].value_or("")); }) {}

absl::StatusOr<std::unique_ptr<Tokens>> Tokens::Open(const std::string& path) {
  std::unique_ptr<Tokens> tokens(new Tokens(path));
  NORMD_RETURN_IF_ERROR(tokens->file_.Load());
  return tokens;
}

absl::Status Tokens::Accept(const std::string& text) {
  NORMD_ASSIGN_OR_RETURN(const std::vector<TokenLine> lines, ParseTokenFile(text));
  last_good_.clear();
  for (const TokenLine& line : lines) {
    last_good_[DigestOf(line.token)] =
        std::make_shared<Grant>(line.identity.empty() ? IdentityOf(line.token) : line.identity);
  }
  Apply(last_good_);
  return absl::OkStatus();
}

void Tokens::KeepThoseIn(const std::string& faulty_text) {
  Grants kept;
  for (const std::string& word : UncommentedWords(faulty_text)) {
    if (const auto found = last_good_.find(DigestOf(word)); found != last_good_.end())
      kept[found->first] = std::make_shared<Grant>(found->second->identity);
  }
  Apply(std::move(kept));
}

void Tokens::Apply(Grants grants) {
  const std::shared_ptr<const Grants> before = this->grants();
  for (const auto& [digest, old] : *before) {
    const auto found = grants.find(digest);
    if (found != grants.end() && found->second->identity == old->identity) {
      found->second = old;
    } else {
      old->revoked = true;
    }
  }
  const MutexLock lock(mutex_);
  grants_ = std::make_shared<Grants>(std::move(grants));
}

std::shared_ptr<const Tokens::Grants> Tokens::grants() const {
  const MutexLock lock(mutex_);
  return grants_;
}

absl::StatusOr<std::shared_ptr<const Grant>> Tokens::Identify(std::string_view header) const {
  constexpr absl::string_view kScheme = "Bearer ";
  const absl::string_view text(header.data(), header.size());
  if (!absl::StartsWithIgnoreCase(text, kScheme))
    return absl::UnauthenticatedError(
        "the call has no token; expected the header 'authorization: Bearer TOKEN'");
  const auto digest = DigestOf(text.substr(kScheme.size()));
  const std::shared_ptr<const Grants> all = grants();
  std::shared_ptr<const Grant> match;
  for (const auto& [known, grant] : *all) {
    if (CRYPTO_memcmp(known.data(), digest.data(), digest.size()) == 0) match = grant;
  }
  if (match == nullptr) return absl::UnauthenticatedError("the token is not one of this server's");
  return match;
}

}  // namespace normd::security
