"""Plain PyTorch baselines for the speed benchmark. They train layers of 300-100-300 with fused Adam."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F

ACCELERATOR, DEVICE = ("gpu", "cuda") if torch.cuda.is_available() else ("cpu", "cpu")
PLAIN_TRAINER = {
    "accelerator": ACCELERATOR,
    "devices": 1,
    "limit_val_batches": 0,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class EpochTimer(pl.Callback):
    """Times whole training epochs, from the start of one to the start of the next."""

    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def on_train_epoch_start(self, *_: Any) -> None:
        torch.get_device_module(DEVICE).synchronize()
        self.timestamps.append(time.perf_counter())

    on_train_end = on_train_epoch_start

    def compute_throughput(self, row_count: int) -> float:
        """Returns rows per second in the median epoch, excluding the first, which warms up and fits any sampler."""
        return row_count / float(np.median(np.diff(self.timestamps)[1:]))


def measure_loop_throughput(train_epoch: Callable[[], None], row_count: int, epochs: int) -> float:
    """`EpochTimer.compute_throughput` for a loop that runs outside Lightning."""
    timer = EpochTimer()
    for _ in range(epochs):
        timer.on_train_epoch_start()
        train_epoch()
    timer.on_train_end()
    return timer.compute_throughput(row_count)


def encode_frame(frame: pd.DataFrame) -> Tensor:
    return torch.tensor(
        frame.apply(lambda column: column if column.dtype.kind == "f" else column.factorize()[0]).to_numpy("float32")
    )


class _AutoEncoder(nn.Module):
    """The plugin's network in plain PyTorch, with an embedding and a softmax for each categorical column."""

    def __init__(self, frame: pd.DataFrame, extra_outputs: int = 0) -> None:
        super().__init__()
        continuous, categorical = frame.select_dtypes("number"), frame.select_dtypes(exclude="number")
        self.table, self.continuous_count = encode_frame(continuous.join(categorical)).to(DEVICE), continuous.shape[1]
        self.cardinalities = categorical.nunique().tolist()
        self.embeddings = nn.ModuleList(
            nn.Embedding(cardinality, (cardinality + 2) // 2) for cardinality in self.cardinalities
        )
        input_dim = self.continuous_count + sum(embedding.embedding_dim for embedding in self.embeddings)
        output_dim = self.continuous_count + sum(self.cardinalities) + extra_outputs
        self.encoder = nn.Sequential(nn.Linear(input_dim, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU())
        self.decoder = nn.Sequential(nn.Linear(100, 300), nn.ReLU(), nn.Linear(300, output_dim))

    def forward(self, x: Tensor) -> Tensor:
        if self.cardinalities:
            embedded = [
                embed(x[:, self.continuous_count + index].long()) for index, embed in enumerate(self.embeddings)
            ]
            x = torch.cat([x[:, : self.continuous_count], *embedded], dim=1)
        return self.decoder(self.encoder(x))

    def compute_reconstruction_loss(self, output: Tensor, x: Tensor) -> Tensor:
        """Returns the loss summed over the columns."""
        values, *logits = output.split([self.continuous_count, *self.cardinalities], dim=1)
        entropies = (
            F.cross_entropy(part, x[:, self.continuous_count + index].long()) for index, part in enumerate(logits)
        )
        return sum(entropies, F.mse_loss(values, x[:, : self.continuous_count]) * self.continuous_count)

    def reconstruct(self, x: Tensor) -> Tensor:
        if not self.cardinalities:
            return self(x)
        values, *logits = self(x).split([self.continuous_count, *self.cardinalities], dim=1)
        return torch.cat([values, *(part.softmax(1) for part in logits)], dim=1)

    def measure_throughput(self, loss: Callable[[Tensor], Tensor], batch_size: int, epochs: int) -> float:
        optimizer = torch.optim.Adam(self.to(DEVICE).parameters(), fused=True)

        def train_epoch() -> None:
            for index in torch.randperm(len(self.table), device=DEVICE).split(batch_size):
                optimizer.zero_grad()
                loss(self.table[index]).backward()
                optimizer.step()

        return measure_loop_throughput(train_epoch, len(self.table), epochs)


def time_plain_vime(frame: pd.DataFrame, batch_size: int, epochs: int) -> float:
    column_count = frame.shape[1]
    network = _AutoEncoder(frame, extra_outputs=column_count)

    def loss(x: Tensor) -> Tensor:
        mask = torch.rand_like(x) < 0.3
        replacements = network.table.gather(0, torch.randint(len(frame), x.shape, device=DEVICE))
        output, logits = network(torch.where(mask, replacements, x)).tensor_split([-column_count], dim=1)
        return F.binary_cross_entropy_with_logits(
            logits, mask.float()
        ) + 2 / column_count * network.compute_reconstruction_loss(output, x)

    return network.measure_throughput(loss, batch_size, epochs)


def time_per_column_core(frame: pd.DataFrame, batch_size: int, epochs: int) -> float:
    """CORE with one forward pass per column. Replacements come from the adjacent row, so they take no time."""
    network = _AutoEncoder(frame)

    def loss(x: Tensor) -> Tensor:
        total = network.compute_reconstruction_loss(network(x), x)
        network.decoder.requires_grad_(False)
        clean = network.reconstruct(x)
        for column in range(x.shape[1]):
            replaced = x.clone()
            replaced[:, column] = x[:, column].roll(1)
            total = total + 0.1 * (network.reconstruct(replaced) - clean).square().sum(1).mean()
        network.decoder.requires_grad_(True)
        return total

    return network.measure_throughput(loss, batch_size, epochs)
