"""The modules that map embeddings to a pretext task's outputs."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.nn.encoder import Encoder, EncoderSpec

# The decoder's inputs are embeddings, not columns, so the embedding layer's settings do not apply.
_NO_EMBEDDING = {"embedding_dims": None, "embedding_dropout": 0.0, "batch_norm_continuous_input": False}


class Decoder(nn.Module):
    """An optional backbone, followed by a linear layer.

    Args:
        backbone_settings: The fields of a backbone's config, or `None` for the linear layer alone.
        input_dim: The size of an embedding.
        output_dim: The size of an output.
    """

    def __init__(self, backbone_settings: Mapping[str, Any] | None, input_dim: int, output_dim: int) -> None:
        super().__init__()
        self.output_dim = output_dim
        self.body = None
        if backbone_settings is not None:
            self.body = Encoder(EncoderSpec({**backbone_settings, **_NO_EMBEDDING}, Schema(input_dim)))
            self.body.add_module("numeric", nn.Identity())
        self.output = nn.Linear(self.body.output_dim if self.body else input_dim, output_dim)
        self.has_train_mode_layers = self.body is not None and self.body.has_train_mode_layers

    def forward(self, embeddings: Tensor) -> Tensor:
        if self.body is not None:
            embeddings = self.body(EncodedTable(embeddings, self.body.spec.schema))
        return self.output(embeddings)


def build_projection_head(embedding_dim: int) -> nn.Module:
    """Returns the two-layer perceptron between an embedding and a contrastive loss."""
    return nn.Sequential(nn.Linear(embedding_dim, embedding_dim), nn.ReLU(), nn.Linear(embedding_dim, embedding_dim))
