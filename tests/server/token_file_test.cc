#include "server/security/token_file.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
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

// Makes each S into a secret of 16 characters.
std::string Filled(absl::string_view text) {
  return absl::StrReplaceAll(text, {{"S", "s3cret-s3cret-s3"}});
}

TEST(TokenFileTest, AFileMeansTheSameHoweverItWasSaved) {
  for (const char* text : {
           "# tokens\nteam S1\nother S2\n",
           "\xef\xbb\xbf# tokens\nteam S1\nother S2",
           "\xef\xbb\xbfteam S1\n\xef\xbb\xbf# joined\nother S2\n",
           "# tokens\r\nteam S1\r\n\r\nother S2\r\n",
           "# tokens\rteam S1\rother S2\r",
           "  #tokens\n\tteam \t S1 \nother S2\t\n",
           "team S1 # ci\nother S2 # ci\n",
           "team S1 #ci\nother S2 #\n",
       }) {
    EXPECT_EQ(ReadTokens(Filled(text)), Filled("team=S1 other=S2")) << text;
  }
  EXPECT_EQ(ReadTokens(Filled("équipe a#S")), Filled("équipe=a#S"));
  EXPECT_EQ(ReadTokens(Filled("S # ci\n//S=")), Filled("=S =//S="));
}

TEST(TokenFileTest, ALineThatCouldBeMisreadIsRefusedByItsNumber) {
  using std::string_literals::operator""s;
  for (const std::string& line :
       {"S #ci"s, "S# ci"s, "S#for ci"s, "\xc2\xa0# S"s, "// S"s, "; S"s, "team S ci"s,
        "team\xc2\xa0S"s, "team S\xe2\x80\x8b"s, "t\0e\0 S"s, "other S0"s, "speech"s,
        "speech s3cret-s3cret-s"s, "a-team-with-a-long-name"s}) {
    const std::string error = ReadTokens(Filled("first S0\r\n" + line));
    EXPECT_THAT(error, testing::StartsWith("line 2 of --token-file ")) << line;
    EXPECT_THAT(error, testing::Not(testing::HasSubstr("s3cret")));
  }
  EXPECT_THAT(ReadTokens("IDENTITY TOKEN\n"), testing::HasSubstr("no token of 16 characters"));
  EXPECT_THAT(ReadTokens(Filled("S1\nteam S2")), testing::HasSubstr("has an identity"));
  EXPECT_EQ(ReadTokens("\xef\xbb\xbf# tokens\n"), "--token-file has no tokens");
}

}  // namespace
}  // namespace normd::test
