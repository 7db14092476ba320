// Between the API's messages and the kernel library's types, for the server and
// the clients alike.

#ifndef WIRE_CONVERT_H_
#define WIRE_CONVERT_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "normd/kernels/problem.h"
#include "normd/v1/norm.pb.h"

namespace normd::wire {

// These check only what the library's types cannot hold: unknown enum values.
absl::StatusOr<Descriptor> FromProto(const v1::NormDescriptor& norm);
absl::StatusOr<TensorSpec> FromProto(const v1::Tensor& tensor, absl::string_view name);
absl::StatusOr<Operand> OutputFromProto(int output, absl::string_view field);

v1::DataType ToProto(DType dtype);
v1::NormDescriptor ToProto(const Descriptor& norm);
v1::Output ToProto(Operand output);
// Everything but the payload.
void Describe(const TensorSpec& spec, v1::Tensor& tensor);

// The tensor that a request or response has for `operand`, by the field's name.
// Null if the message has no such field, or for the first, if it is not set.
const v1::Tensor* FindTensor(const google::protobuf::Message& message, Operand operand);
v1::Tensor* AddTensor(google::protobuf::Message& message, Operand operand);
const google::protobuf::FieldDescriptor* FindField(const google::protobuf::Message& message,
                                                   Operand operand);

// The fields of a request that an older server would ignore, and that its response must therefore
// list in `applied`.
using FieldNames = std::vector<std::string>;

FieldNames FieldsToApply(const google::protobuf::Message& request, const v1::NormDescriptor& norm,
                         bool has_lengths);

template <typename Request>
FieldNames FieldsToApply(const Request& request) {
  return FieldsToApply(request, request.norm(), request.lengths_size() > 0);
}

// Fails with kUnimplemented if a field is missing from `applied`.
absl::Status CheckApplied(const FieldNames& sent,
                          const google::protobuf::RepeatedPtrField<std::string>& applied);

}  // namespace normd::wire

#endif  // WIRE_CONVERT_H_
