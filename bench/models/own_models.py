"""Two models as people write them for themselves, of classes that no library lists."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ModulatedBlock(nn.Module):
    """A diffusion block whose time embedding scales and shifts its second norm."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.GroupNorm(32, width) for width in (inputs, outputs))
        self.convolutions = nn.ModuleList(
            nn.Conv2d(width, outputs, 3, padding=1) for width in (inputs, outputs)
        )
        self.modulation = nn.Linear(256, 2 * outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        gain, offset = self.modulation(time)[..., None, None].chunk(2, dim=1)
        hidden = self.convolutions[0](F.silu(self.norms[0](x)))
        hidden = F.silu(self.norms[1](hidden) * (1 + gain) + offset)
        y: Tensor = self.shortcut(x) + self.convolutions[1](hidden)
        return y


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.time = nn.Buffer(torch.randn(16, 256))
        self.stem, self.head = nn.Conv2d(8, 128, 3, padding=1), nn.Conv2d(128, 8, 3, padding=1)
        self.encoder = nn.ModuleList(map(ModulatedBlock, (128, 128, 256), (128, 256, 256)))
        self.decoder = nn.ModuleList(map(ModulatedBlock, (512, 512, 256), (256, 128, 128)))

    def forward(self, x: Tensor) -> Tensor:
        x, levels = self.stem(x), []
        for block in self.encoder:
            levels.append(block(x, self.time))
            x = F.avg_pool2d(levels[-1], 2)
        for block, level in zip(self.decoder, reversed(levels), strict=True):
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), level], dim=1), self.time)
        y: Tensor = self.head(x)
        return y


class Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.norm, self.activation = nn.BatchNorm2d(outputs), nn.SiLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation(self.norm(self.convolution(x)))
        return y


class Stage(nn.Module):
    """It halves the image, doubles the channels, and refines half of those."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.entry = nn.Sequential(Unit(width, 2 * width, 3, 2), Unit(2 * width, 2 * width, 1))
        self.refine = nn.Sequential(Unit(width, width, 3), Unit(width, width, 3))
        self.exit = Unit(3 * width, 2 * width, 1)

    def forward(self, x: Tensor) -> Tensor:
        kept, rest = self.entry(x).chunk(2, dim=1)
        y: Tensor = self.exit(torch.cat([kept, rest, rest + self.refine(rest)], dim=1))
        return y


def detector() -> nn.Module:
    return nn.Sequential(Unit(3, 48, 3, 2), *map(Stage, (48, 96, 192, 384)))
