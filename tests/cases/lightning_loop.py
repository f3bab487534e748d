"""A healthy job on Lightning, which validates and saves after each of its four epochs."""

import tempfile
import time

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import timers

EPOCHS = 4


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(512, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 10)
        )

    def training_step(self, batch, _):
        timers.end_step()
        with timers.timed("forward"):
            return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def backward(self, loss):
        with timers.timed("backward"):
            loss.backward()

    def validation_step(self, batch, _):
        self.layers(batch[0])

    def on_before_optimizer_step(self, _):
        self.began = time.perf_counter()

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        timers.add("optimizer", time.perf_counter() - self.began)

    def on_validation_start(self):
        self.began = time.perf_counter()

    def on_validation_end(self):
        timers.add("evaluation", time.perf_counter() - self.began)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def loader(batches):
    rows = 256 * batches
    return DataLoader(TensorDataset(torch.randn(rows, 512), torch.randint(10, (rows,))), 256)


with tempfile.TemporaryDirectory() as out:
    trainer = lightning.Trainer(
        max_epochs=EPOCHS, accelerator="cpu", default_root_dir=out, enable_progress_bar=False
    )
    trainer.fit(Classifier(), loader(70), loader(20))
timers.counts.update(evaluations=EPOCHS, checkpoints=EPOCHS)
timers.tell()
