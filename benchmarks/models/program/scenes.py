"""Detection, segmentation and diffusion, on images of one coloured square."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from task import Batch, Task
from torch import Tensor, nn

COLOURS = 3


def squares(count: int, side: int) -> Batch:
    """Labels start at 1, since 0 is the background."""
    colours = torch.randint(COLOURS, (count,))
    corners = torch.randint(side // 2, (count, 2))
    boxes = torch.cat([corners, corners + torch.randint(side // 3, side // 2 + 1, (count, 1))], 1)
    images, masks = 0.2 * torch.rand(count, 3, side, side), torch.zeros(count, side, side, dtype=torch.long)
    for image, mask, colour, (left, top, right, bottom) in zip(images, masks, colours, boxes.tolist(), strict=True):
        image[colour, top:bottom, left:right] += 0.8
        mask[top:bottom, left:right] = colour + 1
    return {"images": images, "masks": masks, "boxes": boxes.float(), "labels": colours + 1}


def retinanet() -> Task:
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.retinanet import RetinaNetHead
    from torchvision.ops import Conv2dNormActivation

    backbone = nn.Sequential(*(Conv2dNormActivation(width, 32, stride=2) for width in (3, 32, 32)))
    backbone.out_channels = 32
    anchors = AnchorGenerator(sizes=((12, 16),), aspect_ratios=((1.0,),))
    head = RetinaNetHead(32, num_anchors=2, num_classes=COLOURS + 1, norm_layer=partial(nn.GroupNorm, 4))
    model = RetinaNet(backbone, COLOURS + 1, min_size=32, max_size=32, anchor_generator=anchors, head=head)

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        pairs = zip(batch["boxes"], batch["labels"], strict=True)
        targets = [{"boxes": box[None], "labels": label[None]} for box, label in pairs]
        return sum(model(list(batch["images"]), targets).values())

    return Task(model, partial(squares, 12, 32), loss, clip=1.0)


def detr() -> Task:
    from torchvision.ops import box_convert
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    side = 32
    backbone = ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic", out_features=["stage2"]
    )
    config = DetrConfig(
        backbone_config=backbone,
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=64,
        decoder_ffn_dim=64,
        num_queries=4,
        num_labels=COLOURS + 1,
        init_std=0.1,  # the default suits a width of 256
    )
    model = DetrForObjectDetection(config).requires_grad_()  # it freezes its backbone, which here is not pretrained

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        pairs = zip(box_convert(batch["boxes"] / side, "xyxy", "cxcywh"), batch["labels"], strict=True)
        labels = [{"boxes": box[None], "class_labels": label[None]} for box, label in pairs]
        return model(pixel_values=batch["images"], labels=labels).loss

    scenes = squares(32, side)  # it learns too slowly for a fall to show over fresh batches
    # Its first gradients are so large that a scaler would spend most of the run coming down from its default.
    return Task(model, lambda: scenes, loss, rate=3e-3, clip=0.1, first_scale=2.0**5)


def segformer() -> Task:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    config = SegformerConfig(
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[16, 32],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=32,
        num_labels=COLOURS + 1,
    )

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        return model(pixel_values=batch["images"], labels=batch["masks"]).loss

    return Task(SegformerForSemanticSegmentation(config), partial(squares, 8, 32), loss, rate=3e-3, evaluates=True)


def unet() -> Task:
    from diffusers import DDPMScheduler, UNet2DModel

    model = UNet2DModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        norm_num_groups=4,
    )
    schedule = DDPMScheduler()

    def draw() -> Batch:
        clean = 2 * squares(8, 8)["images"] - 1
        noise, times = torch.randn_like(clean), torch.randint(schedule.config.num_train_timesteps, (len(clean),))
        return {"noisy": schedule.add_noise(clean, noise, times), "times": times, "noise": noise}

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        return F.mse_loss(model(batch["noisy"], batch["times"]).sample.float(), batch["noise"])

    return Task(model, draw, loss, clip=1.0)
