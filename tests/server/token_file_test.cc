#include "server/security/token_file.h"

#include "absl/strings/str_join.h"
#include "tests/support/backends.h"

namespace normd::test {
namespace {

// As IDENTITY=TOKEN with spaces between, or the error.
std::string ReadTokens(absl::string_view text) {
  const auto lines = security::ParseTokenFile(text);
  if (!lines.ok()) return std::string(lines.status().message());
  return absl::StrJoin(*lines, " ", [](std::string* out, const security::TokenLine& line) {
    absl::StrAppend(out, line.identity, "=", line.token);
  });
}

TEST(TokenFileTest, AFileMeansTheSameHoweverItWasSaved) {
  for (const char* text : {
           "# tokens\nteam s3cret\nother\n",
           "\xef\xbb\xbf# tokens\nteam s3cret\nother",
           "\xef\xbb\xbfteam s3cret\n\xef\xbb\xbf# joined\nother\n",
           "# tokens\r\nteam s3cret\r\n\r\nother\r\n",
           "# tokens\rteam s3cret\rother\r",
           "  #tokens\n\tteam \t s3cret \nother\t\n",
           "team s3cret # ci\nother # ci\n",
           "team s3cret #ci\nother #\n",
       }) {
    EXPECT_EQ(ReadTokens(text), "team=s3cret =other") << text;
  }
  EXPECT_EQ(ReadTokens("équipe a#b\n//c="), "équipe=a#b =//c=");
}

TEST(TokenFileTest, ALineThatCouldBeMisreadIsRefusedByItsNumber) {
  using std::string_literals::operator""s;
  for (const std::string& line :
       {"s3cret #ci"s, "s3cret# ci"s, "s3cret#for ci"s, "\xc2\xa0# s3cret"s, "// s3cret"s,
        "; s3cret"s, "team s3cret ci"s, "team\xc2\xa0s3cret"s, "team s3cret\xe2\x80\x8b"s,
        "t\0e\0 s3cret"s, "other first"s}) {
    const std::string error = ReadTokens("first\r\n" + line);
    EXPECT_THAT(error, testing::StartsWith("line 2 of --token-file ")) << line;
    EXPECT_THAT(error, testing::Not(testing::HasSubstr("s3cret")));
  }
  EXPECT_EQ(ReadTokens("\xef\xbb\xbf# tokens\n"), "--token-file has no tokens");
}

}  // namespace
}  // namespace normd::test
