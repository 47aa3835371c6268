"""Replacements for layers of pytorch-tabular's backbones, and context managers that change their training mode."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pt_core_plugin.config_utils import patch_attribute

_BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.SyncBatchNorm)


class BatchNorm(nn.BatchNorm1d):
    """Uses the running statistics for a batch or a ghost batch of one row, which torch's layer rejects."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.shape[0] == 1:
            assert self.running_mean is not None and self.running_var is not None
            # The statistics are cloned because another ghost batch may update them before the backward pass.
            mean, variance = self.running_mean.clone(), self.running_var.clone()
            return F.batch_norm(x, mean, variance, self.weight, self.bias, eps=self.eps)
        return super().forward(x)


class CategoryEmbedding(nn.Embedding):
    """Maps the index `UNKNOWN` (-1) to the mean embedding. If there is only one category, it maps to half of that."""

    def forward(self, indices: Tensor) -> Tensor:
        mean_embedding = self.weight.detach().sum(0, keepdim=True) / max(self.num_embeddings, 2)
        weight = torch.cat([self.weight, mean_embedding])
        return F.embedding(indices.remainder(self.num_embeddings + 1), weight, self.padding_idx)


def replace_layers(network: nn.Module) -> None:
    """Changes the classes of the network's layers to those of this module. The weights and their names are kept."""
    replacements: dict[type, type] = {nn.BatchNorm1d: BatchNorm, nn.Embedding: CategoryEmbedding}
    for name, module in network.named_modules():
        if not name.endswith("cont_embedding_layer"):  # That layer embeds columns, not categories.
            module.__class__ = replacements.get(type(module), type(module))


def contains_train_mode_layers(network: nn.Module) -> bool:
    """Returns whether a perceptron's output for a row is random, or depends on the other rows, in training mode."""
    return any(isinstance(module, (nn.Dropout, nn.RReLU, *_BATCH_NORM_TYPES)) for module in network.modules())


@contextmanager
def freeze_parameters(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """What is computed in this context gives `parameters` no gradient, even if the backward pass runs later."""
    with ExitStack() as stack:
        for parameter in parameters:
            stack.enter_context(patch_attribute(parameter, "requires_grad", False))
        yield


@contextmanager
def disable_stochastic_layers(network: nn.Module) -> Iterator[None]:
    """Makes equal rows of one batch give equal outputs, without updating any running statistics.

    Dropout is disabled. BatchNorm uses the statistics of the whole batch: with its running statistics, a penalty could
    be lowered just by shrinking the preceding weights. `network` must have the attribute `has_train_mode_layers`.
    """
    modules = [module for module in network.modules() if module.training] if network.has_train_mode_layers else []
    with ExitStack() as stack:
        for module in modules:
            flag_name = "track_running_stats" if isinstance(module, _BATCH_NORM_TYPES) else "training"
            stack.enter_context(patch_attribute(module, flag_name, False))
            if hasattr(module, "virtual_batch_size"):
                stack.enter_context(patch_attribute(module, "virtual_batch_size", sys.maxsize))
        yield
