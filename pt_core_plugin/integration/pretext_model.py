"""The Lightning module of the self-supervised methods."""

from typing import Any

from omegaconf import DictConfig
from pytorch_tabular.ssl_models import SSLBaseModel
from torch import Tensor, nn

from pt_core_plugin.data.table import Batch
from pt_core_plugin.integration.lightning_module import ObjectiveModule, get_schema
from pt_core_plugin.methods.pretext import PretextObjective
from pt_core_plugin.nn.encoder import Encoder


class PretextModel(ObjectiveModule, SSLBaseModel):
    """Adapts a `PretextObjective` to pytorch-tabular's interface for self-supervised models."""

    objective: PretextObjective

    def __init__(self, config: DictConfig, *, inferred_config: DictConfig, **custom_arguments: Any) -> None:
        if names := [name for name, value in custom_arguments.items() if value and "optimizer" not in name]:
            raise ValueError(f"Pretraining has its own loss and no metrics, so it takes no {names}.")
        super().__init__(config, inferred_config=inferred_config)
        self.objective = PretextObjective(config, get_schema(inferred_config))
        self.initialize_training_state(custom_arguments)

    @property
    def encoder(self) -> Encoder:
        return self.objective.encoder

    featurizer = encoder

    @property
    def embedding_layer(self) -> nn.Module:
        return self.encoder.embedding_layer

    def featurize(self, x: Batch) -> Tensor:
        """Returns the embeddings of a batch, of shape (row_count, embedding_dim)."""
        return self.encoder.encode(self.encoder.embed(x))

    forward = featurize

    def _do_nothing(self, *args: Any, **kwargs: Any) -> None:
        """Overrides the hooks of `SSLBaseModel` whose work the objective does."""

    _setup_encoder_decoder = _check_and_verify = _build_network = _do_nothing
    _setup_loss = _setup_metrics = calculate_loss = calculate_metrics = _do_nothing
