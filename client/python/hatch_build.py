"""Compiles the proto files to descriptors, which unlike generated code suit any protobuf."""

from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class DescriptorHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        protos = Path(self.root).parents[1] / "proto"
        target = Path(self.root) / "src/normd/normd.binpb"
        # A source distribution has the result, and not the proto files.
        if not (protos / "normd").is_dir() and target.exists():
            return
        flags = [f"-I{protos}", "--include_imports", f"--descriptor_set_out={target}"]
        if protoc.main(["protoc", *flags, "normd/v1/service.proto"]) != 0:
            raise RuntimeError(f"cannot compile {protos}; build from a whole checkout of normd")
