// The codec against the generated parser.

#include "wire/codec.h"

#include "tests/server/service_fixture.h"
#include "tests/support/random_example.h"

namespace normd::test {
namespace {

TEST(CodecTest, AgreesWithTheGeneratedParserOnAnyBytes) {
  std::mt19937 random(1);
  int views = 0;
  int invalid = 0;
  for (int seed = 0; seed < 3000; ++seed) {
    // Two messages end to end repeat their fields; then unknown ones of each type.
    std::string bytes =
        ToRequest<v1::BackwardRequest>(RandomExample(seed, 20, false)).SerializeAsString() +
        ToRequest<v1::BackwardRequest>(RandomExample(seed + 1, 20, false)).SerializeAsString();
    if (seed % 3 == 0) bytes.insert(0, "\xf8\x01\x05\xfd\x01wxyz\xfa\x01\x02hi\x10\x07");
    if (seed % 7 == 0) bytes += "\xfb\x01\x08\x01\xfc\x01";
    if (seed % 2 == 0) bytes[random() % bytes.size()] = static_cast<char>(random());
    if (seed % 11 == 0) bytes.resize(random() % bytes.size() + 1);
    std::vector<grpc::Slice> slices;
    for (size_t at = 0; at < bytes.size(); at += slices.back().size())
      slices.emplace_back(bytes.substr(at, 1 + random() % 60));

    v1::BackwardRequest expected;
    v1::BackwardRequest actual;
    const auto payloads = wire::Parse(grpc::ByteBuffer(slices.data(), slices.size()), actual);
    ASSERT_EQ(payloads.ok(), expected.ParseFromString(bytes)) << seed;
    invalid += payloads.ok() ? 0 : 1;
    if (!payloads.ok()) continue;
    for (const auto& [number, pieces] : payloads->by_field) {
      auto& tensor = *static_cast<v1::Tensor*>(actual.GetReflection()->MutableMessage(
          &actual, actual.GetDescriptor()->FindFieldByNumber(number)));
      for (const std::string_view piece : pieces) tensor.mutable_data()->append(piece);
      ++views;
    }
    ASSERT_EQ(actual.SerializeAsString(), expected.SerializeAsString()) << seed;
  }
  EXPECT_GT(views, 5000);
  EXPECT_GT(invalid, 200);
}

TEST(CodecTest, ManyFieldsAreSlowToParseAndManyBytesAreNot) {
  const auto is_quick = [](const std::string& bytes) {
    const grpc::Slice slice(bytes);
    return wire::IsQuickToParse({&slice, 1}, *v1::ForwardRequest::descriptor());
  };
  v1::ForwardRequest request;
  request.mutable_x()->mutable_data()->resize(1 << 20);
  EXPECT_TRUE(is_quick(request.SerializeAsString()));
  std::string unknown;
  for (int i = 0; i < 10000; ++i) unknown += "\xf8\x07\x01";
  EXPECT_FALSE(is_quick(unknown));
  request.mutable_scale()->mutable_values()->Resize(10000, 1);
  EXPECT_FALSE(is_quick(request.SerializeAsString()));
}

}  // namespace
}  // namespace normd::test
