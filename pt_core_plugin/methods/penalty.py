"""CORE's penalty in bounded memory, for pretraining and for semi-supervised training."""

import math
from collections.abc import Callable, Iterable
from itertools import product

import torch
from torch import Tensor, nn

from pt_core_plugin.data.table import EncodedTable

Penalty = Callable[[EncodedTable, Tensor, Tensor], Tensor]  # `compute_core_penalty` with its network bound
MAX_UNTILED_COPY_COUNT = 4096
_TILE_ROW_COUNT, _TILE_COLUMN_COUNT = 256, 32


def compute_tiled_penalty(
    penalty: Penalty, parameters: Iterable[nn.Parameter], rows: EncodedTable, columns: Tensor, replacements: Tensor
) -> Tensor:
    """Returns `penalty(rows, columns, replacements)`, computed in tiles of rows and columns if there are many copies.

    Each tile's gradient with respect to `parameters` is computed immediately and its graph is freed. Memory therefore
    does not grow with the number of columns, and no forward pass is repeated.
    """
    if len(columns) * len(rows) <= MAX_UNTILED_COPY_COUNT:
        return penalty(rows, columns, replacements)
    trainable = [parameter for parameter in parameters if parameter.requires_grad] if torch.is_grad_enabled() else []
    total, gradients = rows.values.new_zeros(()), [torch.zeros_like(parameter) for parameter in trainable]
    tiles = product(_split_evenly(len(rows), _TILE_ROW_COUNT), _split_evenly(len(columns), _TILE_COLUMN_COUNT))
    for row_slice, column_slice in tiles:
        tile_replacements = replacements[column_slice, row_slice]
        tile_columns = columns[column_slice] if columns.shape[1] == 1 else columns[column_slice, row_slice]
        tile_fraction = tile_replacements.numel() / replacements.numel()
        tile_penalty = tile_fraction * penalty(rows[row_slice], tile_columns, tile_replacements)
        if trainable:
            torch._foreach_add_(gradients, torch.autograd.grad(tile_penalty, trainable, materialize_grads=True))
        total = total + tile_penalty.detach()
    # Each of these terms has the value 0, and the accumulated gradient.
    pairs = zip(trainable, gradients, strict=True)
    return sum((((parameter - parameter.detach()) * gradient).sum() for parameter, gradient in pairs), total)


def _split_evenly(length: int, max_size: int) -> list[slice]:
    """Returns slices of nearly equal size, so that BatchNorm never receives a tile of very few rows."""
    count = math.ceil(length / max_size)
    return [slice(length * index // count, length * (index + 1) // count) for index in range(count)]
