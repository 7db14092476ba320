# frozen_string_literal: true

# Normalizes 8 MiB through normd. client/examples/README.md says how to run it.

require 'grpc'
require 'normd/v1/service_services_pb'

stub = Normd::V1::NormService::Stub.new(
  ARGV.fetch(0, '127.0.0.1:50051'), :this_channel_is_insecure,
  # gRPC's own limit on a response is 4 MiB.
  channel_args: { 'grpc.max_receive_message_length' => -1 }, timeout: 60
)

channels = 8
length = 1 << 18
data = [1, 2, 3, 4].pack('e*') * (channels * length / 4)

response = stub.forward(
  Normd::V1::ForwardRequest.new(
    norm: { kind: :NORM_KIND_GROUP, groups: 2 },
    x: { dtype: :DATA_TYPE_FLOAT32, shape: [1, channels, length], data: data }
  )
)
y = response.y.data
puts "#{y.bytesize} bytes, ending in #{y[-16..].unpack('e*').map { |value| format('%.4f', value) }.join(' ')}"
