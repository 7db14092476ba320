#include "wire/codec.h"

#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "normd/kernels/status.h"

namespace normd::wire {
namespace {

using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

void AppendHeader(int field, size_t length, std::string& out) {
  std::array<uint8_t, 16> bytes{};
  uint8_t* end = CodedOutputStream::WriteVarint32ToArray(
      static_cast<uint32_t>(field) << 3 | kDelimited, bytes.data());
  out.append(bytes.data(), CodedOutputStream::WriteVarint64ToArray(length, end));
}

// Copies a message except for its tensors' data, of which it keeps views.
class Splitter {
 public:
  Splitter(const grpc::ByteBuffer& buffer, Payloads& payloads)
      : buffer_(buffer), reader_(&buffer_), input_(&reader_), payloads_(payloads) {}

  // False for anything unusual, which the generated parser then judges.
  bool Run(const google::protobuf::Descriptor& type, std::string& rest) {
    const auto size = static_cast<int>(buffer_.Length());
    while (input_.CurrentPosition() < size) {
      const std::optional<Field> field = ReadField(size);
      if (!field) return false;
      const auto* known = field->delimited ? type.FindFieldByNumber(field->number) : nullptr;
      const bool tensor = known != nullptr && known->message_type() == v1::Tensor::descriptor();
      if (!(tensor ? SplitTensor(*field, rest) : Keep(*field, rest))) return false;
    }
    return true;
  }

 private:
  struct Field {
    int number;
    bool delimited;
    int begin;
    int end;
  };

  // Leaves the input at the start of the value, or for a varint at its end.
  std::optional<Field> ReadField(int limit) {
    const int begin = input_.CurrentPosition();
    uint64_t tag = 0;
    uint64_t length = 0;
    // The generated parser is stricter about padded tags and lengths.
    const auto read_short = [&](uint64_t& value) {
      const int before = input_.CurrentPosition();
      return input_.ReadVarint64(&value) && input_.CurrentPosition() - before <= 5 &&
             value >> 31 == 0;
    };
    if (!read_short(tag)) return std::nullopt;
    const uint64_t type = tag & 7;
    if (type == kFixed64 || type == kFixed32) {
      length = type == kFixed64 ? 8 : 4;
    } else if (uint64_t ignored = 0; type == kDelimited
                                         ? !read_short(length)
                                         : type != kVarint || !input_.ReadVarint64(&ignored)) {
      return std::nullopt;
    }
    const int64_t end = input_.CurrentPosition() + static_cast<int64_t>(length);
    if (end > limit) return std::nullopt;
    return Field{static_cast<int>(tag >> 3), type == kDelimited, begin, static_cast<int>(end)};
  }

  bool SplitTensor(const Field& tensor, std::string& rest) {
    std::string inner;
    while (input_.CurrentPosition() < tensor.end) {
      const std::optional<Field> field = ReadField(tensor.end);
      if (!field) return false;
      if (field->delimited && field->number == v1::Tensor::kDataFieldNumber) {
        // As with any field, the last occurrence counts.
        auto& views = payloads_.by_field[tensor.number];
        views.clear();
        Visit(input_.CurrentPosition(), field->end,
              [&](std::string_view view) { views.push_back(view); });
        if (!SkipTo(field->end)) return false;
      } else if (!Keep(*field, inner)) {
        return false;
      }
    }
    AppendHeader(tensor.number, inner.size(), rest);
    rest += inner;
    return true;
  }

  bool Keep(const Field& field, std::string& out) {
    Visit(field.begin, field.end, [&](std::string_view view) { out += view; });
    return SkipTo(field.end);
  }

  bool SkipTo(int position) { return input_.Skip(position - input_.CurrentPosition()); }

  // Ranges must come in order.
  template <typename Use>
  void Visit(size_t begin, size_t end, Use use) {
    while (begin < end) {
      const grpc::Slice& slice = payloads_.slices[slice_];
      const size_t slice_end = slice_begin_ + slice.size();
      if (begin >= slice_end) {
        slice_begin_ = slice_end;
        ++slice_;
        continue;
      }
      const size_t length = std::min(end, slice_end) - begin;
      use({reinterpret_cast<const char*>(slice.begin()) + (begin - slice_begin_), length});
      begin += length;
    }
  }

  grpc::ByteBuffer buffer_;
  grpc::ProtoBufferReader reader_;
  CodedInputStream input_;
  Payloads& payloads_;
  size_t slice_ = 0;
  size_t slice_begin_ = 0;
};

}  // namespace

absl::StatusOr<Payloads> Parse(const grpc::ByteBuffer& buffer, google::protobuf::Message& message) {
  Payloads payloads;
  if (buffer.Dump(&payloads.slices).ok()) {
    std::string rest;
    if (!Splitter(buffer, payloads).Run(*message.GetDescriptor(), rest)) {
      payloads.by_field.clear();
      rest.clear();
      for (const grpc::Slice& slice : payloads.slices) rest.append(slice.begin(), slice.end());
    }
    if (message.ParseFromString(rest)) return payloads;
  }
  return Invalid("the message is not a valid ", message.GetTypeName());
}

grpc::ByteBuffer Serialize(const google::protobuf::Message& message,
                           const std::vector<LooseTensor>& tensors) {
  std::string text = message.SerializeAsString();
  std::vector<grpc::Slice> slices;
  for (const auto& [field, description, data] : tensors) {
    std::string inner = description.SerializeAsString();
    AppendHeader(v1::Tensor::kDataFieldNumber, data.size(), inner);
    AppendHeader(field, inner.size() + data.size(), text);
    slices.emplace_back(std::exchange(text, {}) + inner);
    slices.push_back(data);
  }
  if (slices.empty()) slices.emplace_back(text);
  return {slices.data(), slices.size()};
}

}  // namespace normd::wire
