"""The whole models that model_bench.py times. Their weights are random."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import own_models
import torch
from torch import nn


def monai_networks() -> ModuleType:
    # MONAI 1.6 decorates some classes with a part of TorchScript that PyTorch has since removed.
    vars(torch.jit).setdefault("interface", lambda kind: kind)
    return importlib.import_module("monai.networks.nets")


def vae_decoder() -> nn.Module:
    vae = importlib.import_module("diffusers").AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    decoder: nn.Module = vae.decoder
    return decoder


def unet_3d() -> nn.Module:
    strides = [1] + [2] * 5
    model: nn.Module = monai_networks().DynUNet(3, 1, 3, [3] * 6, strides, strides[1:])
    return model


def resnet_50() -> nn.Module:
    model: nn.Module = importlib.import_module("torchvision.models").resnet50()
    # With its branches at full strength, a random ResNet's gradients are all noise in 16 bits, and
    # a check of them would show nothing.
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            nn.init.constant_(parameter, 0.05)
    return model


class FrozenResNet(nn.Module):
    """ResNet-50 as detectors train it, with nothing in its batch norms left to learn."""

    def __init__(self) -> None:
        super().__init__()
        self.resnet = resnet_50()
        self.norms = [one for one in self.modules() if isinstance(one, nn.BatchNorm2d)]
        for norm in self.norms:
            norm.requires_grad_(False)

    def train(self, mode: bool = True) -> "FrozenResNet":
        super().train(mode)
        for norm in self.norms:
            norm.eval()
        return self

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.resnet(x)
        return y


class DiffusionStep(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.unet = importlib.import_module("diffusers").UNet2DConditionModel(
            cross_attention_dim=768
        )
        self.time = nn.Buffer(torch.full((4,), 500.0))
        self.text = nn.Buffer(torch.randn(4, 77, 768))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        sample: torch.Tensor = self.unet(x, self.time, self.text).sample
        return sample


class VideoDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.vae = importlib.import_module("diffusers").AutoencoderKLWan()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        sample: torch.Tensor = self.vae.decode(x).sample
        return sample


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        library = importlib.import_module("transformers")
        sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
        self.model = library.LlamaModel(library.LlamaConfig(num_hidden_layers=8, **sizes))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden: torch.Tensor = self.model(inputs_embeds=x, use_cache=False).last_hidden_state
        return hidden


def from_timm(name: str, **options: int) -> Callable[[], nn.Module]:
    return lambda: importlib.import_module("timm").create_model(name, **options)


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    #: Training is forward and backward under bfloat16 autocast. Inference is in bfloat16.
    trains: bool
    #: Whether it is also timed in a CUDA graph, because the host limits it.
    graphed: bool = False


WORKLOADS = {
    "VAE decode": Workload(vae_decoder, (1, 4, 128, 128), trains=False),
    "VAE training": Workload(vae_decoder, (8, 4, 32, 32), trains=True),
    "3-D U-Net training": Workload(unet_3d, (2, 1, 128, 128, 128), trains=True),
    "ResNet-50 training": Workload(resnet_50, (128, 3, 224, 224), trains=True),
    "Diffusion UNet": Workload(DiffusionStep, (4, 4, 64, 64), trains=False, graphed=True),
    "Own U-Net training": Workload(own_models.UNet, (16, 8, 128, 128), trains=True),
    "Own detector training": Workload(own_models.detector, (32, 3, 640, 640), trains=True),
    "EfficientNet training": Workload(
        from_timm("efficientnet_b0"), (128, 3, 224, 224), trains=True
    ),
    "ResNet-50 inference": Workload(resnet_50, (32, 3, 224, 224), trains=False),
    "Video VAE decode": Workload(VideoDecoder, (1, 16, 2, 60, 104), trains=False),
    "ViT training": Workload(
        from_timm("vit_base_patch16_224", depth=6), (128, 3, 224, 224), trains=True
    ),
    "One Llama token": Workload(Llama, (4, 1, 2048), trains=False),
    "Frozen ResNet-50 training": Workload(FrozenResNet, (128, 3, 224, 224), trains=True),
}
