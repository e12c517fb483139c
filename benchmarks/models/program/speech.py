"""Speech recognition with CTC, on recordings in which each letter is a tone."""

from __future__ import annotations

import torch
from task import Batch, Task, own_loss

LETTERS, SAMPLES_PER_LETTER = 8, 160


def tones() -> Batch:
    """Letter 0 is CTC's blank."""
    letters = torch.randint(1, LETTERS, (8, 4))
    waves = (0.3 * letters[:, :, None] * torch.arange(SAMPLES_PER_LETTER)).sin().flatten(1)
    return {"input_values": waves + 0.1 * torch.randn_like(waves), "labels": letters}


def wav2vec2() -> Task:
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC, set_seed

    set_seed(torch.initial_seed())  # its time masks come from numpy
    config = Wav2Vec2Config(
        vocab_size=LETTERS,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        conv_dim=(16, 16, 16),
        conv_kernel=(10, 3, 3),
        conv_stride=(5, 2, 2),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        mask_time_length=2,
        ctc_loss_reduction="mean",
    )
    return Task(Wav2Vec2ForCTC(config), tones, own_loss, clip=1.0, evaluates=True)
