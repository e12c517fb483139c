"""Classifiers of images. Each imports its own library, which takes longer than its training."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from task import Batch, Task
from torch import Tensor, nn

CLASSES, SIDE = 4, 32


def patterns(count: int) -> Callable[[], Batch]:
    """A colour and a coarse pattern for each class, under noise."""
    coarse = torch.randn(CLASSES, 3, 1, 1) + torch.randn(CLASSES, 3, 4, 4)
    templates = F.interpolate(coarse, SIDE)

    def draw() -> Batch:
        labels = torch.randint(CLASSES, (count,))
        return {"images": templates[labels] + torch.randn(count, 3, SIDE, SIDE), "labels": labels}

    return draw


def cross_entropy(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch["images"]), batch["labels"], label_smoothing=0.1)


def resnet() -> Task:
    from timm.models.resnet import BasicBlock, ResNet

    model = ResNet(BasicBlock, (1, 1, 1, 1), CLASSES, channels=(16, 16, 32, 64))
    return Task(model, patterns(16), cross_entropy, rate=0.02, optimizer="sgd", evaluates=True)


def efficientnet() -> Task:
    from torchvision.models.efficientnet import EfficientNet, MBConvConfig

    stages = [MBConvConfig(1, 3, 1, 16, 8, 1), MBConvConfig(4, 3, 2, 8, 16, 2), MBConvConfig(4, 5, 2, 16, 24, 1)]
    return Task(EfficientNet(stages, dropout=0.2, num_classes=CLASSES), patterns(16), cross_entropy, rate=3e-3)


def convnext() -> Task:
    from timm.models.convnext import ConvNeXt

    model = ConvNeXt(num_classes=CLASSES, depths=(1, 1, 2, 1), dims=(16, 32, 48, 64), drop_path_rate=0.1)
    return Task(model, patterns(16), cross_entropy, evaluates=True)


def vit() -> Task:
    from timm.models.vision_transformer import VisionTransformer

    model = VisionTransformer(SIDE, patch_size=8, num_classes=CLASSES, embed_dim=64, depth=2, num_heads=4)
    return Task(model, patterns(16), cross_entropy, clip=1.0, evaluates=True)


def swin() -> Task:
    from torchvision.models import SwinTransformer

    model = SwinTransformer([4, 4], 24, depths=[2, 2], num_heads=[2, 4], window_size=[4, 4], num_classes=CLASSES)
    return Task(model, patterns(16), cross_entropy, clip=5.0)
