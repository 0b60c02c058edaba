"""The networks named `builtin:NAME`: a small CNN, ResNet-20 and the BagNets."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import InputError

STRIDE = 8  # pixels from one patch to the next

_EXPANSION = 4
_STRIDES = (2, 2, 2, 1)


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        outputs, self.trim, self.stride = _EXPANSION * width, kernel - 1, stride
        self.conv1 = nn.Conv2d(inputs, width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, kernel, stride if self.trim else 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = nn.Conv2d(width, outputs, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.downsample: nn.Module = nn.Identity()
        if inputs != outputs:
            projection = nn.Conv2d(inputs, outputs, 1, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        # Nothing is padded, so the skip path gives up what the kernel does. A slice takes the
        # stride of each 1x1 convolution: with few channels, theirs can crash a CPU's backward pass.
        kept = slice(None, -self.trim or None, self.stride)
        skip = x[:, :, kept, kept] if self.trim or self.stride > 1 else x
        inner = self.bn1(self.conv1(x if self.trim else skip)).relu()
        residual: Tensor = self.bn3(self.conv3(self.bn2(self.conv2(inner)).relu()))
        shortcut: Tensor = self.downsample(skip)
        return (residual + shortcut).relu()


class BagNet(nn.Module):
    """A ResNet-50 whose logits are a mean over small patches (Brendel and Bethge, 2019).

    `blocks` is the number of blocks in each of the four stages, or one number for all. Layers are
    named as in the authors' PyTorch models, so that their state dicts load.
    """

    patch: ClassVar[int]  # the side of the receptive field, in pixels

    def __init__(
        self, num_classes: int = 10, width: int = 64, blocks: int | Sequence[int] = (3, 4, 6, 3)
    ) -> None:
        super().__init__()
        counts = list(blocks) if isinstance(blocks, list | tuple) else [blocks] * len(_STRIDES)
        sizes = [size for size in (width, *counts) if isinstance(size, int) and size >= 1]
        if len(counts) != len(_STRIDES) or len(sizes) <= len(counts):
            raise InputError(
                f"A BagNet cannot have width={width} and blocks={blocks}. Give whole numbers above "
                "zero, as in --model-arg width=16 --model-arg blocks=1, or blocks=[2,2,2,2]."
            )
        self.conv1 = nn.Conv2d(3, width, 1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        stages, inputs, seen = [], width, 3
        for stage, (count, stride) in enumerate(zip(sizes[1:], _STRIDES, strict=True)):
            inner, kernel = width * 2**stage, 3 if seen < self.patch else 1
            seen += (kernel - 1) * 2**stage
            first, inputs = _Bottleneck(inputs, inner, kernel, stride), _EXPANSION * inner
            rest = (_Bottleneck(inputs, inner) for _ in range(count - 1))
            stages.append(nn.Sequential(first, *rest))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = nn.Linear(inputs, num_classes)

    def patch_features(self, x: Tensor) -> Tensor:
        """[N, channels, rows, columns], for the patches that start every `STRIDE` pixels."""
        if isinstance(x, Tensor) and min(x.shape[2:]) < self.patch:  # a tracer's proxy has no size
            raise InputError(
                f"BagNet-{self.patch} reads patches of {self.patch} pixels, which do not fit in "
                f"images of {x.shape[2]}x{x.shape[3]}. Use a --size of at least {self.patch}, or a "
                "BagNet with smaller patches."
            )
        x = self.bn1(self.conv2(self.conv1(x))).relu()
        features: Tensor = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return features

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.fc(self.patch_features(x).mean((2, 3)))
        return logits


class BagNet9(BagNet):
    """A ResNet-50 that sees only patches of 9 px. The arguments width and blocks slim it."""

    patch = 9


class BagNet17(BagNet):
    """The same, with patches of 17 px."""

    patch = 17


class BagNet33(BagNet):
    """The same, with patches of 33 px."""

    patch = 33


class SmallCnn(nn.Module):
    """Four convolutions; trains in seconds on a CPU at 32 px."""

    def __init__(self, num_classes: int = 10, width: int = 16) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        inputs = 3
        for outputs, stride in ((width, 1), (2 * width, 2), (2 * width, 2), (4 * width, 2)):
            convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
            inputs = outputs
        self.body = nn.Sequential(*layers)
        self.head = nn.Linear(inputs, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.body(x).mean((2, 3)))
        return logits


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.padding = (outputs - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, outputs, 3, 2 if self.padding else 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        residual: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if self.padding:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return (residual + x).relu()


class ResNet20(nn.Module):
    """The CIFAR-10 ResNet of He et al. (2016), with shortcuts that carry no weights."""

    def __init__(self, num_classes: int = 10) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = nn.Sequential(_Block(16, 16), _Block(16, 16), _Block(16, 16))
        self.layer2 = nn.Sequential(_Block(16, 32), _Block(32, 32), _Block(32, 32))
        self.layer3 = nn.Sequential(_Block(32, 64), _Block(64, 64), _Block(64, 64))
        self.linear = nn.Linear(64, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu()
        logits: Tensor = self.linear(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))
        return logits


BUILTIN: dict[str, Callable[..., nn.Module]] = {
    "small-cnn": SmallCnn,
    "resnet20": ResNet20,
    "bagnet9": BagNet9,
    "bagnet17": BagNet17,
    "bagnet33": BagNet33,
}
