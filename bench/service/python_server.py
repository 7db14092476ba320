"""The server that a user would write with grpcio and PyTorch, as a baseline.

It serves Forward for float32 group, instance and layer norm. Its argument is the
build's proto/normd.binpb.
"""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import torch
from google.protobuf import descriptor_pb2, message_factory

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GROUP, INSTANCE = 3, 4
FILES = descriptor_pb2.FileDescriptorSet.FromString(Path(sys.argv[1]).read_bytes())
MESSAGES = message_factory.GetMessages(FILES.file)
Request = MESSAGES["normd.v1.ForwardRequest"]
Response = MESSAGES["normd.v1.ForwardResponse"]


def encode(tensor: torch.Tensor) -> dict[str, Any]:
    return {"dtype": 1, "shape": tensor.shape, "data": tensor.cpu().numpy().tobytes()}


def forward(request: Any, _context: Any) -> Any:
    x = torch.frombuffer(request.x.data, dtype=torch.float32).view(*request.x.shape).to(DEVICE)
    if request.norm.kind in (GROUP, INSTANCE):
        n, c = x.shape[:2]
        groups = request.norm.groups or c
        outputs = torch.native_group_norm(x, None, None, n, c, x[0, 0].numel(), groups, 1e-5)
    else:
        outputs = torch.native_layer_norm(x, x.shape[-1:], None, None, 1e-5)
    y, mean, inv_variance = map(encode, outputs)
    return Response(y=y, saved_mean=mean, saved_inv_variance=inv_variance)


def main() -> None:
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    method = grpc.unary_unary_rpc_method_handler(
        forward, Request.FromString, Response.SerializeToString
    )
    service = grpc.method_handlers_generic_handler("normd.v1.NormService", {"Forward": method})
    server = grpc.server(
        ThreadPoolExecutor(8), [service], options=[("grpc.max_receive_message_length", -1)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"listening on 127.0.0.1:{port}", file=sys.stderr, flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main()
