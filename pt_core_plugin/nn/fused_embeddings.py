"""One lookup for the embeddings of all categorical columns, whose operator count does not grow with theirs."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from pt_core_plugin.data.table import UNKNOWN


class FusedEmbeddings(nn.Module):
    """Equals the concatenated outputs of one `CategoryEmbedding` for each column. It has no weights of its own.

    The weights are read as one flat vector, followed by the embeddings of `UNKNOWN`.

    Args:
        embedding_dims: The cardinality and the embedding size of each column.
    """

    output_to_column_index: Tensor
    weight_to_output_index: Tensor
    offsets: Tensor
    strides: Tensor
    unknown_indices: Tensor
    divisors: Tensor

    def __init__(self, embedding_dims: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        cardinalities, sizes = torch.tensor(embedding_dims).t()
        columns, outputs = torch.repeat_interleave(sizes), torch.arange(int(sizes.sum()))
        blocks = outputs.split(sizes.tolist())
        weight_counts = cardinalities * sizes
        block_offsets = (weight_counts - sizes).cumsum(0) - (weight_counts - sizes)
        buffers = {
            "output_to_column_index": columns,
            "weight_to_output_index": torch.cat(list(map(Tensor.repeat, blocks, cardinalities.tolist()))),
            "offsets": outputs + block_offsets[columns],
            "strides": sizes[columns],
            "unknown_indices": weight_counts.sum() + outputs,
            "divisors": cardinalities.clamp(min=2)[columns],
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

    def forward(self, categorical: Tensor, layers: Iterable[nn.Embedding]) -> Tensor:
        """Maps category indices of shape (row_count, column_count) to shape (row_count, sum of embedding sizes)."""
        weights = torch.cat([layer.weight.flatten() for layer in layers])
        sums = weights.new_zeros(len(self.offsets)).index_add(0, self.weight_to_output_index, weights.detach())
        table = torch.cat([weights, sums / self.divisors])
        categories = categorical.gather(1, self.output_to_column_index.expand(len(categorical), -1))
        indices = torch.where(categories == UNKNOWN, self.unknown_indices, self.offsets + self.strides * categories)
        return table.gather(0, indices.flatten()).view_as(indices)
