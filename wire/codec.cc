#include "wire/codec.h"

#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "normd/kernels/status.h"
#include "normd/kernels/types.h"

namespace normd::wire {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

enum WireType : uint8_t {
  kVarint = 0,
  kFixed64 = 1,
  kDelimited = 2,
  kGroupStart = 3,
  kGroupEnd = 4,
  kFixed32 = 5
};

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
      if (known != nullptr && known->is_repeated() &&
          known->type() == FieldDescriptor::TYPE_BYTES) {
        if (payloads_.repeated.size() == kNumOperands ||
            !View(*field, payloads_.repeated.emplace_back()))
          return false;
      } else if (known != nullptr && known->name() == "data") {
        if (!View(*field, payloads_.data)) return false;
      } else if (!(tensor ? SplitTensor(*field, rest) : Keep(*field, rest))) {
        return false;
      }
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
        if (!View(*field, payloads_.by_field[tensor.number])) return false;
      } else if (!Keep(*field, inner)) {
        return false;
      }
    }
    AppendHeader(tensor.number, inner.size(), rest);
    rest += inner;
    return true;
  }

  bool View(const Field& field, std::vector<std::string_view>& views) {
    views.clear();
    Visit(input_.CurrentPosition(), field.end,
          [&](std::string_view view) { views.push_back(view); });
    return SkipTo(field.end);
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

// A byte or two of these can become a hundred once parsed.
constexpr int64_t kMostEntries = 1 << 20;

struct Count {
  int64_t most_entries;
  int64_t entries = 0;
  // Tensors' numbers are no entries, because they are at most four times as large once parsed.
  int64_t number_bytes = 0;
};

// Stops once it is past the most. False if the bytes are malformed.
bool CountEntries(CodedInputStream& input, const google::protobuf::Descriptor& type, Count& count) {
  while (count.entries <= count.most_entries && input.BytesUntilLimit() > 0) {
    const uint32_t tag = input.ReadTag();
    const uint32_t wire_type = tag & 7;
    const FieldDescriptor* field = type.FindFieldByNumber(static_cast<int>(tag >> 3));
    const bool real = field != nullptr && (field->type() == FieldDescriptor::TYPE_DOUBLE ||
                                           field->type() == FieldDescriptor::TYPE_FLOAT);
    // These are KServe's int8 values, of which a negative one takes ten bytes.
    const bool integers = field != nullptr && field->name() == "int_contents";
    const int real_wire_type =
        real && field->type() == FieldDescriptor::TYPE_DOUBLE ? kFixed64 : kFixed32;
    if (!real || wire_type != static_cast<uint32_t>(real_wire_type)) ++count.entries;
    uint64_t value = 0;
    if (tag == 0 ||
        ((wire_type == kVarint || wire_type == kDelimited) && !input.ReadVarint64(&value)))
      return false;
    if (wire_type == kVarint || wire_type == kGroupStart || wire_type == kGroupEnd) continue;
    if (wire_type != kDelimited) value = wire_type == kFixed64 ? 8 : 4;
    if (value > static_cast<uint64_t>(input.BytesUntilLimit())) return false;
    const auto length = static_cast<int>(value);
    if (wire_type == kDelimited && field != nullptr && field->message_type() != nullptr) {
      const auto limit = input.PushLimit(length);
      if (!CountEntries(input, *field->message_type(), count)) return false;
      input.PopLimit(limit);
      continue;
    }
    if (real || integers) {
      count.number_bytes += length;
    } else if (wire_type == kDelimited && field != nullptr && field->is_packable()) {
      count.entries += length;
    }
    if (!input.Skip(length)) return false;
  }
  return true;
}

absl::Status CheckEntries(CodedInputStream& input, size_t bytes,
                          const google::protobuf::Message& message) {
  std::ignore = input.PushLimit(static_cast<int>(bytes));
  Count count{kMostEntries};
  if (!CountEntries(input, *message.GetDescriptor(), count))
    return Invalid("the message is not a valid ", message.GetTypeName());
  if (count.entries <= kMostEntries) return absl::OkStatus();
  return Invalid("the message has over ", kMostEntries,
                 " fields and list entries, apart from tensors' numbers");
}

// Joins text and data into slices. Short data is copied, which costs less than a slice.
class Joiner {
 public:
  void Add(const grpc::Slice& data) {
    if (data.size() < 1024) {
      text.append(data.begin(), data.end());
      return;
    }
    Flush();
    slices.push_back(data);
  }

  void Flush() {
    if (!text.empty() || slices.empty()) slices.emplace_back(text);
    text.clear();
  }

  grpc::ByteBuffer Finish() {
    Flush();
    return {slices.data(), slices.size()};
  }

  std::string text;
  std::vector<grpc::Slice> slices;
};

}  // namespace

absl::StatusOr<Payloads> Parse(const grpc::ByteBuffer& buffer, google::protobuf::Message& message) {
  Payloads payloads;
  if (buffer.Dump(&payloads.slices).ok()) {
    std::string rest;
    if (!Splitter(buffer, payloads).Run(*message.GetDescriptor(), rest)) {
      payloads.by_field.clear();
      payloads.data.clear();
      payloads.repeated.clear();
      rest.clear();
      for (const grpc::Slice& slice : payloads.slices) rest.append(slice.begin(), slice.end());
    }
    if (std::ssize(rest) > kMostEntries) {
      CodedInputStream input(reinterpret_cast<const uint8_t*>(rest.data()),
                             static_cast<int>(rest.size()));
      NORMD_RETURN_IF_ERROR(CheckEntries(input, rest.size(), message));
    }
    if (message.ParseFromString(rest)) return payloads;
  }
  return Invalid("the message is not a valid ", message.GetTypeName());
}

bool IsQuickToParse(const grpc::ByteBuffer& buffer, const google::protobuf::Descriptor& type) {
  constexpr int64_t kQuickEntries = 8192;
  const auto bytes = static_cast<int64_t>(buffer.Length());
  if (bytes <= 2 * kQuickEntries) return true;
  if (bytes > 2 << 20) return false;
  grpc::ByteBuffer shared = buffer;
  grpc::ProtoBufferReader reader(&shared);
  CodedInputStream input(&reader);
  std::ignore = input.PushLimit(static_cast<int>(bytes));
  Count count{kQuickEntries};
  return CountEntries(input, type, count) &&
         count.entries + count.number_bytes / 8 <= kQuickEntries;
}

absl::Status ParseWhole(const grpc::ByteBuffer& buffer, google::protobuf::Message& message) {
  grpc::ByteBuffer shared = buffer;
  if (std::cmp_greater(buffer.Length(), kMostEntries)) {
    grpc::ProtoBufferReader reader(&shared);
    CodedInputStream input(&reader);
    NORMD_RETURN_IF_ERROR(CheckEntries(input, buffer.Length(), message));
  }
  grpc::ProtoBufferReader reader(&shared);
  if (reader.status().ok() && message.ParseFromZeroCopyStream(&reader)) return absl::OkStatus();
  return Invalid("the message is not a valid ", message.GetTypeName());
}

grpc::Slice Lend(std::string_view data, std::shared_ptr<const void> owner) {
  using Owner = std::shared_ptr<const void>;
  return {const_cast<char*>(data.data()), data.size(),
          [](void* held) { delete static_cast<Owner*>(held); }, new Owner(std::move(owner))};
}

grpc::ByteBuffer Serialize(const google::protobuf::Message& message,
                           const std::vector<LooseTensor>& tensors) {
  Joiner out{message.SerializeAsString()};
  for (const auto& [field, description, data] : tensors) {
    std::string inner = description.SerializeAsString();
    AppendHeader(v1::Tensor::kDataFieldNumber, data.size(), inner);
    AppendHeader(field, inner.size() + data.size(), out.text);
    out.text += inner;
    out.Add(data);
  }
  return out.Finish();
}

grpc::ByteBuffer Serialize(const google::protobuf::Message& message, int field,
                           const std::vector<grpc::Slice>& entries) {
  Joiner out{message.SerializeAsString()};
  for (const grpc::Slice& entry : entries) {
    AppendHeader(field, entry.size(), out.text);
    out.Add(entry);
  }
  return out.Finish();
}

size_t AppendNested(int field, const google::protobuf::Message& head, int inner_field,
                    const grpc::ByteBuffer* inner, std::vector<grpc::Slice>& slices) {
  std::string start = head.SerializeAsString();
  std::vector<grpc::Slice> parts;
  const size_t length = inner != nullptr && inner->Dump(&parts).ok() ? inner->Length() : 0;
  if (inner != nullptr) AppendHeader(inner_field, length, start);
  Joiner out{{}, std::move(slices)};
  AppendHeader(field, start.size() + length, out.text);
  out.text += start;
  const size_t bytes = out.text.size() + length;
  for (const grpc::Slice& part : parts) out.Add(part);
  out.Flush();
  slices = std::move(out.slices);
  return bytes;
}

}  // namespace normd::wire
