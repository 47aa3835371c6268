"""The semi-supervised consistency losses."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from pt_core_plugin.config_utils import build_optional_config, check_choice, check_number
from pt_core_plugin.corruption import sample_columns
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.losses import compute_core_penalty, compute_pseudo_label_loss, compute_vime_consistency
from pt_core_plugin.methods.configs import KnockoffConfig
from pt_core_plugin.methods.penalty import compute_tiled_penalty
from pt_core_plugin.nn.fold_ensemble import FoldEnsemble
from pt_core_plugin.nn.layers import disable_stochastic_layers
from pt_core_plugin.samplers.corruption_source import CorruptionSource, SamplerSpec

_PSEUDO_LABEL_WARMUP_STEPS = 200
_MAX_RELATIVE_EXCESS = 2
_LOGIT_ADJUSTMENT_RATE = 0.8  # At a lower rate, the adjustment and the network oscillate more.


@dataclass
class ConsistencyConfig:
    """A loss that penalizes changes of the prediction when unlabeled rows are corrupted.

    A method's name, such as `"vime"`, can be passed in place of this config.

    Args:
        method: `"core"` replaces one column at a time and sums over the columns. `"vime"` averages over corrupted
            views. `"pseudo_label"` trains a corrupted view on the clean row's sharpened prediction, adjusted to the
            class frequencies of the labels.
        beta: The weight of the loss.
        knockoffs: The source of replacement values. The default is `"auto"` for CORE, and otherwise the marginal
            distributions.
        columns_per_row: The number of columns that CORE samples for each row. `None` gives the paper's exact sum.
        mask_probability: The probability that a value of a view is corrupted.
        views: VIME's number of views, K.
        unlabeled_batch_size: The number of rows that are sampled at each step. The default is the batch size.
        warmup_steps: The number of steps over which the weight rises from 0. The default is 200 for pseudo-labels,
            and otherwise 0.
    """

    method: str = "core"
    beta: float = 1.0
    knockoffs: Any = None
    columns_per_row: int | None = 2
    mask_probability: float = 0.3
    views: int = 3
    unlabeled_batch_size: int | None = None
    warmup_steps: int | None = None

    def __post_init__(self) -> None:
        check_choice("method", self.method, ["core", "vime", "pseudo_label"])
        check_number("beta", self.beta)
        check_number("columns_per_row", self.columns_per_row, 1, integer=True, optional=True)
        check_number("mask_probability", self.mask_probability, 0, 1)
        check_number("views", self.views, 1, integer=True)
        check_number("unlabeled_batch_size", self.unlabeled_batch_size, 1, integer=True, optional=True)
        check_number("warmup_steps", self.warmup_steps, integer=True, optional=True)
        self.knockoffs = build_optional_config(KnockoffConfig, "knockoffs", self.knockoffs)

    def get_sampler_spec(self) -> SamplerSpec | None:
        if self.method == "core":
            return SamplerSpec((self.knockoffs or KnockoffConfig()).sampler, multi_column=False)
        return self.knockoffs and SamplerSpec(self.knockoffs.sampler, multi_column=True)

    def get_weight(self, step: int) -> float:
        """Returns `beta`, reduced during the warmup."""
        default_steps = _PSEUDO_LABEL_WARMUP_STEPS if self.method == "pseudo_label" else 0
        warmup_steps = default_steps if self.warmup_steps is None else self.warmup_steps
        return self.beta * (min(step / warmup_steps, 1) if warmup_steps else 1)

    def compute_loss(
        self, network: FoldEnsemble, labeled_rows: EncodedTable, source: CorruptionSource, generator: Generator
    ) -> Tensor:
        """Returns the members' mean unweighted loss on one sample of the training rows, with the same corruption."""
        row_count = self.unlabeled_batch_size or len(labeled_rows)
        rows = source.get_source_rows(labeled_rows).sample_with_replacement(row_count, generator)
        spec, losses = self.get_sampler_spec(), []
        if spec is not None and self.method == "core":
            columns = sample_columns(rows, self.columns_per_row, generator)
            replacements = source.replace(rows, columns, generator, spec)
            for member in network.members:
                penalty = partial(compute_core_penalty, member.predict_deterministic)
                losses.append(compute_tiled_penalty(penalty, member.parameters(), rows, columns, replacements))
        elif self.method == "vime":
            copies = rows.like(rows.values.repeat(self.views, 1))
            views = source.corrupt(copies, self.mask_probability, generator, spec)[0].values.view(
                self.views, row_count, -1
            )
            losses = [compute_vime_consistency(member.predict_deterministic, rows, views) for member in network.members]
        else:
            view, _ = source.corrupt(rows, self.mask_probability, generator, spec)
            return _compute_self_training_loss(network, rows, view)
        return torch.stack(losses).mean()


def _compute_self_training_loss(network: FoldEnsemble, rows: EncodedTable, view: EncodedTable) -> Tensor:
    """Each member labels the rows for itself, so no information about its validation fold reaches it."""
    members = network.members
    with torch.no_grad(), disable_stochastic_layers(network):
        clean_output = network.predict_training_batch(rows.like(rows.values.repeat(len(members), 1)))
    output = network.predict_training_batch(view.like(view.values.repeat(len(members), 1)))
    if not network.class_counts:
        return (output - clean_output).square().sum(1).mean()
    adjustments = [member.logit_adjustment for member in members]
    row_adjustments = torch.stack(adjustments).repeat_interleave(len(rows), dim=0)
    by_target = (each.split(network.class_counts, dim=1) for each in (output, clean_output, row_adjustments))
    results = [compute_pseudo_label_loss(*arguments) for arguments in zip(*by_target, strict=True)]
    losses, pseudo_labels = zip(*results, strict=True)
    # Distribution alignment: without it, self-training would let one class absorb the others.
    frequencies = torch.cat(pseudo_labels, dim=1).unflatten(0, (len(members), -1)).mean(1)
    relative_excess = frequencies / torch.stack([member.class_priors for member in members]) - 1
    updates = relative_excess.clamp(max=_MAX_RELATIVE_EXCESS).unbind()
    torch._foreach_sub_(adjustments, updates, alpha=_LOGIT_ADJUSTMENT_RATE)
    return torch.stack(losses).sum()
