"""The small network and the column statistics with which a pretrained model imputes and scores cells."""

from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

_HIDDEN_DIM = 128


class CellHead(NamedTuple):
    """CPU tensors that are fitted after pretraining. The field names are the keys in a state dict.

    It is no module, so optimizers, precision casts and device transfers of the pretrained model do not affect it.

    Attributes:
        moments: The mean and inverse standard deviation of each number, of shape (2, number_count).
        quantiles: Quantiles of each number's z-scores, of shape (level_count, number_count).
        is_daily: Whether each number, taken as seconds, is always a whole number of days.
        mean_errors: The mean reconstruction error of each feature, of shape (feature_count,).
        unknown_fractions: The fraction of unknown categories in each categorical feature.
        input_mean: The mean of each input of the network.
        first_weight, second_weight, output_weight: The weights of a perceptron, with the bias as the last column.
    """

    moments: Tensor
    quantiles: Tensor
    is_daily: Tensor
    mean_errors: Tensor
    unknown_fractions: Tensor
    input_mean: Tensor
    first_weight: Tensor
    second_weight: Tensor
    output_weight: Tensor

    def compute_correction(self, inputs: Tensor) -> Tensor:
        """Maps inputs of shape (row_count, input_dim) to what is added to the pretrained model's reconstruction."""
        hidden = _apply_layer(inputs - self.input_mean, self.first_weight).relu()
        hidden = _apply_layer(hidden, self.second_weight).relu()
        return _apply_layer(hidden, self.output_weight)


def initialize_weights(input_dim: int, output_dim: int, generator: Generator) -> list[Tensor]:
    """Returns the three weights of a `CellHead` whose correction is 0."""
    hidden_weights = [
        torch.empty(_HIDDEN_DIM, dim + 1).uniform_(-(dim**-0.5), dim**-0.5, generator=generator)
        for dim in (input_dim, _HIDDEN_DIM)
    ]
    return [*hidden_weights, torch.zeros(output_dim, _HIDDEN_DIM + 1)]


def _apply_layer(inputs: Tensor, weight: Tensor) -> Tensor:
    return F.linear(inputs, weight[:, :-1], weight[:, -1])
