#include "server/security/token_file.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "normd/kernels/status.h"

namespace normd::security {
namespace {

constexpr absl::string_view kByteOrderMark = "\xef\xbb\xbf";

// The words before any comment. A second word such as #ci stays, since it may be a token.
std::vector<std::string> WordsOf(absl::string_view line) {
  std::vector<std::string> words;
  // Any line may have a byte order mark, because files get joined.
  for (const absl::string_view word : absl::StrSplit(absl::StripPrefix(line, kByteOrderMark),
                                                     absl::ByAnyChar(" \t"), absl::SkipEmpty())) {
    if (word[0] == '#' && (words.size() != 1 || word == "#")) break;
    words.emplace_back(word);
  }
  return words;
}

// Says what is wrong with a line, or returns null.
const char* FindFault(const std::vector<std::string>& words) {
  const std::string& first = words.front();
  const std::string& token = words.back();
  if (std::any_of(first.begin(), first.end(), absl::ascii_iscntrl))
    return "has a control character; expected UTF-8 text";
  if (words.size() > 2) return "has more than two words; expected IDENTITY TOKEN, or a token alone";
  if (words.size() == 2 && (token[0] == '#' || absl::StrContains(first, '#'))) {
    return "has a # that may start a comment or belong to a word; put a space on each side of a "
           "comment's #, and use no # in an identity or at the start of a token";
  }
  if (words.size() == 2 && (first.starts_with("//") || first.starts_with(';')))
    return "starts with // or a semicolon; only # starts a comment";
  if (!std::all_of(token.begin(), token.end(), absl::ascii_isgraph))
    return "has a token that is not printable ASCII, so no caller could send it";
  return nullptr;
}

}  // namespace

absl::StatusOr<std::vector<TokenLine>> ParseTokenFile(absl::string_view text) {
  const std::string lines = absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
  std::vector<TokenLine> parsed;
  std::set<std::string> seen;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(lines, '\n')) {
    ++number;
    const std::vector<std::string> words = WordsOf(line);
    if (words.empty()) continue;
    if (const char* fault = FindFault(words))
      return Invalid("line ", number, " of --token-file ", fault);
    if (!seen.insert(words.back()).second)
      return Invalid("line ", number, " of --token-file repeats a token");
    parsed.push_back({words.size() == 2 ? words.front() : "", words.back()});
  }
  if (parsed.empty()) return Invalid("--token-file has no tokens");
  return parsed;
}

}  // namespace normd::security
