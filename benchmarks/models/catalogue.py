"""The models, and what each needs."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.util import find_spec


@dataclass(frozen=True)
class Model:
    name: str
    """The name of the model's suite, and of the function that builds the model."""
    module: str
    """The file of program/ that has that function."""
    kind: str
    libraries: tuple[str, ...] = ()
    pretrained: str | None = None
    """The name of the pretrained weights on the Hugging Face Hub."""


TIMM, TORCHVISION, TRANSFORMERS = ("timm",), ("torchvision",), ("transformers",)

MODELS = [
    Model("resnet", "images", "convolutional", TIMM),
    Model("efficientnet", "images", "convolutional", TORCHVISION),
    Model("convnext", "images", "convolutional", TIMM),
    Model("vit", "images", "attention", TIMM),
    Model("swin", "images", "attention", TORCHVISION),
    Model("bert", "text", "attention", TRANSFORMERS),
    Model("t5", "text", "attention", TRANSFORMERS),
    Model("llama", "text", "attention", TRANSFORMERS),
    Model("distilgpt2_lora", "text", "pretrained", (*TRANSFORMERS, "peft"), "distilbert/distilgpt2"),
    Model("gru", "text", "recurrent"),
    Model("mamba", "text", "recurrent", TRANSFORMERS),
    Model("mixtral", "text", "experts", TRANSFORMERS),
    Model("retinanet", "scenes", "detection", TORCHVISION),
    Model("detr", "scenes", "detection", (*TRANSFORMERS, *TIMM, "scipy")),
    Model("segformer", "scenes", "segmentation", TRANSFORMERS),
    Model("unet", "scenes", "diffusion", ("diffusers",)),
    Model("wav2vec2", "speech", "speech", TRANSFORMERS),
]


def obstacle(model: Model) -> str | None:
    """Return why the model cannot run here, or None. Download its weights now, so that no observed run has to."""
    if missing := [name for name in model.libraries if find_spec(name) is None]:
        return f"Not installed: {', '.join(missing)}."
    if model.pretrained:
        from huggingface_hub import snapshot_download

        try:
            snapshot_download(model.pretrained, allow_patterns=["*config.json", "model.safetensors"])
        except OSError as error:
            return f"{model.pretrained} could not be fetched ({type(error).__name__})."
    return None
