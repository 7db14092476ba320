#ifndef TESTS_SUPPORT_MESSAGES_H_
#define TESTS_SUPPORT_MESSAGES_H_

#include "normd/v1/service.pb.h"
#include "tests/support/example.h"
#include "wire/convert.h"

namespace normd::test {

template <typename Request>
Request ToRequest(const Example& example) {
  Request request;
  *request.mutable_norm() = wire::ToProto(example.spec.norm);
  for (const auto& [operand, tensor] : example.inputs) {
    for (int64_t i = 0; operand == kLengths && i < tensor.spec.Elements(); ++i)
      request.add_lengths(static_cast<int64_t>(tensor.Get(i)));
    v1::Tensor* field = wire::AddTensor(request, operand);
    if (field == nullptr) continue;
    wire::Describe(tensor.spec, *field);
    field->set_data(tensor.bytes);
  }
  if constexpr (requires { request.outputs(); }) {
    for (const Operand output : example.spec.outputs) request.add_outputs(wire::ToProto(output));
    request.mutable_output_strides()->Add(example.spec.output_strides.begin(),
                                          example.spec.output_strides.end());
  }
  return request;
}

}  // namespace normd::test

#endif  // TESTS_SUPPORT_MESSAGES_H_
