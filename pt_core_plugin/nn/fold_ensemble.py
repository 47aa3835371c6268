"""An ensemble of one supervised network for each cross-validation fold."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from pytorch_tabular.models.common.heads import LinearHead, LinearHeadConfig
from torch import Tensor, nn
from torch.func import functional_call, vmap

from pt_core_plugin.config_utils import patch_attribute
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.nn.encoder import Encoder, EncoderSpec
from pt_core_plugin.nn.fold_network import FoldNetwork
from pt_core_plugin.nn.layers import freeze_parameters
from pt_core_plugin.nn.stored_module import StoredModule
from pt_core_plugin.state import State, stored


@stored("fold_ensemble")
class FoldEnsemble(StoredModule):
    """Member i trains on all labels except those of fold i. A prediction is the mean of the members' outputs.

    Args:
        spec: The architecture of each member's encoder.
        output_dim: The total number of logits, or the number of regression targets.
        class_counts: The number of classes of each target. It is empty in regression.
        fold_count: The number of members.
        head_settings: The fields of each member's `LinearHeadConfig`.
        is_bounded: Whether regression outputs are limited to a range.
    """

    members: Any

    def __init__(
        self,
        spec: EncoderSpec,
        output_dim: int,
        class_counts: Sequence[int] = (),
        fold_count: int = 1,
        head_settings: Mapping[str, Any] | None = None,
        is_bounded: bool = False,
    ) -> None:
        super().__init__()
        self.spec, self.output_dim, self.class_counts = spec, output_dim, list(class_counts)
        self.head_settings, self.is_bounded = dict(head_settings or {}), is_bounded
        self.has_frozen_encoders = False
        self.members = nn.ModuleList()
        for _ in range(fold_count):
            encoder = Encoder(spec)
            head = LinearHead(encoder.output_dim, output_dim, LinearHeadConfig(**self.head_settings))
            self.members.append(FoldNetwork(encoder, head, class_counts, is_bounded))
        self.has_train_mode_layers = self.members[0].has_train_mode_layers

    def get_arguments(self) -> State:
        names = ("spec", "output_dim", "class_counts", "head_settings", "is_bounded")
        return {name: getattr(self, name) for name in names} | {"fold_count": len(self.members)}

    def load_encoder_weights(self, weights: Mapping[str, Tensor]) -> None:
        for member in self.members:
            member.encoder.load_state_dict(weights)

    def forward(self, rows: EncodedTable) -> Tensor:
        """Returns the mean of the members' outputs, of shape (row_count, output_dim)."""
        return torch.stack([member(rows) for member in self.members]).mean(0)

    def predict_out_of_fold(self, rows: EncodedTable, folds: Tensor) -> Tensor:
        """Returns each row's output from the member that does not train on its fold."""
        fold_indices = [(folds == fold).nonzero()[:, 0] for fold in range(len(self.members))]
        pairs = zip(self.members, fold_indices, strict=True)
        outputs = [member(rows[indices]) for member, indices in pairs if len(indices)]
        return torch.cat(outputs)[torch.cat(fold_indices).argsort()]

    def predict_training_batch(self, rows: EncodedTable) -> Tensor:
        """Returns the outputs for a training batch, which is the concatenation of one batch for each member."""
        if self.has_train_mode_layers or len(self.members) == 1:
            pairs = zip(self.members, rows.values.chunk(len(self.members)), strict=False)
            return torch.cat([member(rows.like(values)) for member, values in pairs])

        def predict_member(weights: dict[str, Tensor], values: Tensor) -> Tensor:
            return functional_call(self.members[0], weights, rows.like(values), tie_weights=False)

        # Plain perceptrons run as one batched module. Their buffers that affect an output are equal.
        batches = rows.values.unflatten(0, (len(self.members), -1))
        return vmap(predict_member)(self._stack_parameters(), batches).flatten(0, 1)

    def _stack_parameters(self) -> dict[str, Tensor]:
        """Returns each parameter of the members with a leading member dimension. Gradients reach the members."""
        parameters = [dict(member.named_parameters()) for member in self.members]
        return {name: torch.stack([member[name] for member in parameters]) for name in parameters[0]}

    @torch.no_grad()
    def average_weights(self) -> "FoldEnsemble":
        """Returns an ensemble of one network, whose parameters are the means of the members'."""
        average = copy.deepcopy(self)
        del average.members[1:]
        means = {name: stacked.mean(0) for name, stacked in self._stack_parameters().items()}
        average.members[0].load_state_dict(means, strict=False)
        return average

    def scale_learning_rates(self, encoder_factor: float) -> Iterator[tuple[nn.Parameter, float]]:
        """Yields each parameter with its learning-rate factor. Feature gates are not pretrained, so theirs is 1."""
        for member in self.members:
            yield from ((parameter, 1.0) for parameter in member.head.parameters())
            for name, parameter in member.encoder.named_parameters():
                yield parameter, 1.0 if name == "column_scale" else encoder_factor

    @contextmanager
    def freeze_encoders(self) -> Iterator[None]:
        """In this context, the encoders get no gradients and stay in evaluation mode."""
        parameters = [parameter for member in self.members for parameter in member.encoder.parameters()]
        with patch_attribute(self, "has_frozen_encoders", True), freeze_parameters(parameters):
            yield

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for member in self.members:
            member.encoder.train(mode and not self.has_frozen_encoders)
        return self
