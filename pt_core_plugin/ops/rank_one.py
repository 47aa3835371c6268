"""A linear layer on copies of a batch that each change one column, at a cost that is independent of the width."""

import torch
from torch import Tensor, nn


def apply_linear_to_copies(
    layer: nn.Linear, inputs: Tensor, differences: Tensor, input_masks: Tensor, max_input_count: int
) -> Tensor:
    """Returns the layer's output for the rows and for each copy, of shape (1 + copy_count, row_count, output_dim).

    Args:
        layer: The linear layer.
        inputs: The clean inputs, of shape (row_count, input_dim).
        differences: What a copy adds to the inputs of its column, in the same shape.
        input_masks: The inputs that each copy changes, as a mask of shape (copy_count, input_dim).
        max_input_count: The maximum number of inputs that one copy changes.
    """
    input_indices = input_masks.float().topk(max_input_count).indices
    changes = differences.t()[input_indices] * input_masks.gather(1, input_indices)[..., None]
    clean_output = layer(inputs)[None]
    return torch.cat([clean_output, torch.baddbmm(clean_output, changes.mT, layer.weight.t()[input_indices])])
