#include "wire/convert.h"

#include <gtest/gtest.h>

#include "normd/v1/service.pb.h"

namespace normd::test {
namespace {

// normctl makes its flags from the table of operands, and fills each field by its name.
template <typename Request, typename Response>
void ExpectFieldsOf(Pass pass) {
  for (const Operand operand : AllOperands()) {
    if (operand == kLengths || ShapeOf(operand) == OperandShape::kShard) continue;
    const auto* field = IsInput(operand) ? wire::FindField(Request(), operand)
                                         : wire::FindField(Response(), operand);
    EXPECT_EQ(field != nullptr, Uses(pass, operand)) << Name(pass) << ' ' << Name(operand);
  }
}

TEST(ConvertTest, EachCallHasATensorFieldForExactlyTheOperandsOfItsPass) {
  ExpectFieldsOf<v1::ForwardRequest, v1::ForwardResponse>(Pass::kForward);
  ExpectFieldsOf<v1::BackwardRequest, v1::BackwardResponse>(Pass::kBackward);
  ExpectFieldsOf<v1::ComputeMomentsRequest, v1::ComputeMomentsResponse>(Pass::kMoments);
  ExpectFieldsOf<v1::ComputeGradientSumsRequest, v1::ComputeGradientSumsResponse>(
      Pass::kGradientSums);
}

}  // namespace
}  // namespace normd::test
