#include "client/files/npy.h"

#include "tests/support/backends.h"

namespace normd::test {
namespace {

std::string Npy(const std::string& descr, const std::string& rest, const std::string& data) {
  const std::string header = "{'descr': " + descr + ", 'fortran_order': " + rest + ", }\n";
  return std::string("\x93NUMPY\x01\0", 8) + static_cast<char>(header.size()) + '\0' + header +
         data;
}

std::vector<double> ValuesOf(const std::string& file) {
  const cli::Array array = cli::ParseNpy(file).value();
  return HostTensor{array.spec, array.data}.Values().values;
}

TEST(NpyTest, ReadsBigEndianIntegersInFortranOrder) {
  EXPECT_THAT(
      ValuesOf(Npy("'>i2'", "True, 'shape': (2, 2)", std::string("\0\1\0\2\1\0\xff\xfe", 8))),
      testing::ElementsAre(1, 256, 2, -2));
  EXPECT_THAT(ValuesOf(Npy("'|u1'", "False, 'shape': (2L,)", "\x05\xff")),
              testing::ElementsAre(5, 255));
}

TEST(NpyTest, WhatItWritesItReads) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64}) {
    const HostTensor tensor = HostTensor::Make({dtype, {2, 3}, {1, 4}}, Noise(1));
    EXPECT_EQ(ValuesOf(cli::FormatNpy({tensor.spec, tensor.bytes})), tensor.Values().values);
  }
}

TEST(NpyTest, NamesWhatIsWrong) {
  for (const auto& [file, text] : std::vector<std::pair<std::string, std::string>>{
           {"", "not a .npy file"},
           {Npy("'<c8'", "False, 'shape': (1,)", ""),
            "its type is <c8, which is complex; expected"},
           {Npy("'>c16'", "False, 'shape': (1,)", ""),
            "its type is >c16, which is complex; expected"},
           {Npy("[('a', '<f4'), ('b', '<i4')]", "False, 'shape': (1,)", ""),
            "its type is a record with fields; expected"},
           {Npy("'<f4'", "False, 'shape': (2,)", "abcd"),
            "it has 4 bytes of data; shape [2] needs 8"},
           {Npy("'<f4'", "False, 'shape': (x,)", ""), "damaged"},
           {Npy("'<f4'", "False, 'shape': (4294967296, 4294967296)", ""), "at most 2^48"},
           {Npy("'<f4'", "False, 'shape': (1,)", "").substr(0, 20), "ends inside its header"}}) {
    EXPECT_THAT(cli::ParseNpy(file).status(), FailsWith(absl::StatusCode::kInvalidArgument, text));
  }
}

}  // namespace
}  // namespace normd::test
