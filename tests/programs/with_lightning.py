"""A Lightning Trainer with accumulation, clipping, a schedule, validation and checkpoints."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index))

    def on_after_backward(self):
        if "--fault" in sys.argv:
            self.net[0].weight.grad.mul_(0.5)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


lightning.seed_everything(0)
inputs = torch.randn(512, 16)
data = TensorDataset(inputs, inputs[:, :4].argmax(1))
trainer = lightning.Trainer(
    accelerator="cpu",
    precision=sys.argv[1],
    max_epochs=5,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    enable_progress_bar=False,
)
trainer.fit(Classifier(), DataLoader(data, 32, shuffle=True), DataLoader(data, 256))
