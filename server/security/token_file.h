#ifndef SERVER_SECURITY_TOKEN_FILE_H_
#define SERVER_SECURITY_TOKEN_FILE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace normd::security {

struct TokenLine {
  std::string identity;  // Empty if the line has only a token.
  std::string token;
};

// Reads the format of docs/security.md. A line that could be read in two ways is refused, because
// the wrong reading would make a comment a token and log the secret as its identity. Errors give
// the line's number and never quote the file.
absl::StatusOr<std::vector<TokenLine>> ParseTokenFile(absl::string_view text);

// The words of any file, even a faulty one, that are outside what may be meant as a comment.
std::vector<std::string> UncommentedWords(absl::string_view text);

}  // namespace normd::security

#endif  // SERVER_SECURITY_TOKEN_FILE_H_
