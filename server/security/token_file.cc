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

// An identity whose token was erased, or a row of headings, must not pass for a token.
constexpr size_t kLeastTokenBytes = 16;

std::vector<std::string> LinesOf(absl::string_view text) {
  return absl::StrSplit(absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}}), '\n');
}

bool StartsOtherComment(const std::string& word) {
  return word.starts_with("//") || word.starts_with(';');
}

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
  if (words.size() == 2 && StartsOtherComment(first))
    return "starts with // or a semicolon; only # starts a comment";
  if (!std::all_of(token.begin(), token.end(), absl::ascii_isgraph))
    return "has a token that is not printable ASCII, so no caller could send it";
  if (token.size() < kLeastTokenBytes)
    return "has no token of 16 characters or more; make one with `openssl rand -hex 32`";
  return nullptr;
}

}  // namespace

absl::StatusOr<std::vector<TokenLine>> ParseTokenFile(absl::string_view text) {
  std::vector<TokenLine> parsed;
  std::set<std::string> seen;
  int number = 0;
  for (const std::string& line : LinesOf(text)) {
    ++number;
    const std::vector<std::string> words = WordsOf(line);
    if (words.empty()) continue;
    if (const char* fault = FindFault(words))
      return Invalid("line ", number, " of --token-file ", fault);
    if (!seen.insert(words.back()).second)
      return Invalid("line ", number, " of --token-file repeats a token");
    if (!parsed.empty() && parsed.front().identity.empty() != (words.size() == 1)) {
      return Invalid("line ", number, " of --token-file has ", words.size() == 1 ? "no" : "an",
                     " identity, unlike those before it; expected one on every line, or on none");
    }
    parsed.push_back({words.size() == 2 ? words.front() : "", words.back()});
  }
  if (parsed.empty()) return Invalid("--token-file has no tokens");
  return parsed;
}

std::vector<std::string> UncommentedWords(absl::string_view text) {
  std::vector<std::string> all;
  for (const std::string& line : LinesOf(text)) {
    const std::vector<std::string> words = WordsOf(line);
    all.insert(all.end(), words.begin(), std::ranges::find_if(words, [](const std::string& word) {
                 return StartsOtherComment(word) || word.ends_with('#');
               }));
  }
  return all;
}

}  // namespace normd::security
