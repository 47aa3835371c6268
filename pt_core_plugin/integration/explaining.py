"""Overrides of pytorch-tabular's feature attribution methods."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pytorch_lightning as pl
import torch
from pytorch_tabular import TabularModel
from torch import Tensor

from pt_core_plugin.data.frames import FrameSubset, validate_frame
from pt_core_plugin.data.table import UNKNOWN, Schema
from pt_core_plugin.integration.arguments import copy_with_new_config, require_head, require_model
from pt_core_plugin.integration.batches import Batches
from pt_core_plugin.integration.isolation import preserve_global_state
from pt_core_plugin.preprocessing import labels

_INTEGRATION_BATCH_SIZE = 4096  # interpolated rows per forward pass of integrated gradients


@preserve_global_state()
def explain(
    model: TabularModel,
    data: pd.DataFrame,
    method: str | None = None,
    method_args: dict[str, Any] | None = None,
    baselines: float | Tensor | str | None = None,
    *,
    target: object = None,
    **kwargs: Any,
) -> pd.DataFrame:
    """Attributes a regression output, or a class's logit minus the mean of the other logits, to the columns.

    pytorch-tabular explains each row's own label, and can assign attributions to the wrong columns.

    Args:
        data: The rows to explain.
        method: A Captum method. The default is "IntegratedGradients", or "GradientShap" if `baselines` is given.
        method_args: The arguments of that method's constructor. `kwargs` go to its `attribute`.
        baselines: As in pytorch-tabular. The default is one row of zeros after scaling and mean category embeddings.
        target: A class label, or a list, array or Series with one per row. The default is the last class in sorted
            order, which is the positive class of a binary target.

    Returns:
        Attributions of shape (row_count, column_count), with the index of `data`. If all rows explain one class,
        `attrs["target"]` is its label, which the header of a multiclass result shows too.
    """
    require_head(model, "explain")
    require_model(model, "explain")
    if model.model.backbone.input_to_column_index is None or len(model.config.target) > 1:
        raise NotImplementedError(
            "explain needs one target, and a backbone other than TabNet, TabTransformer and Stacking. "
            "Use sklearn.inspection.permutation_importance instead."
        )
    data = validate_frame(data.to_frame().T if isinstance(data, pd.Series) else data, [], "data")
    preprocessor, clone = model.datamodule.preprocessor, copy_with_new_config(model)
    clone.model = copy.deepcopy(model.model).cpu().eval()
    clone.config.continuous_cols = preprocessor.names[: preprocessor.schema.continuous]
    clone.config.categorical_cols = preprocessor.names[preprocessor.schema.continuous :]
    classes = model.datamodule.classes[0] if model.datamodule.classes else []
    clone.target_indices = _find_target_indices(model, target, len(data))
    if classes:
        clone.model.compute_head = partial(_contrast_logits, clone.model.compute_head)

    method = method or ("IntegratedGradients" if baselines is None else "GradientShap")
    if method == "IntegratedGradients":
        kwargs.setdefault("internal_batch_size", max(len(data), _INTEGRATION_BATCH_SIZE))
    if baselines is None:  # DeepLiftShap requires several baselines.
        baselines = _embed_mean_rows(clone, row_count=2 if method == "DeepLiftShap" else 1)
    elif isinstance(baselines, str) and model.datamodule.table is None:
        raise ValueError(f"baselines={baselines!r} needs training rows, and this model has none. Omit baselines.")
    pl.seed_everything(model.config.seed, verbose=False)
    attributions = TabularModel.explain(clone, data, method, method_args or {}, baselines, **kwargs)
    attributions = _merge_derived_features(attributions, model.model.schema).set_axis(data.index)
    if model.datamodule.extrapolators:
        trends = _attribute_trend(clone, data)
        attributions[trends.columns] += trends.to_numpy()
    if classes and len(clone.target_indices.unique()) == 1:
        label = attributions.attrs["target"] = classes[clone.target_indices[0]]
        attributions.columns.name = f"{model.config.target[0]}={label}" if len(classes) > 2 else None
    return attributions


@torch.no_grad()
def _attribute_trend(model: TabularModel, data: pd.DataFrame) -> pd.DataFrame:
    """Returns each column's term of the extrapolated trend, which is additive and is 0 within the labeled range."""
    preprocessor, (extrapolator,) = model.datamodule.preprocessor, model.datamodule.extrapolators
    offsets = extrapolator.compute_column_offsets(extrapolator.read_columns(FrameSubset.from_frame(data), preprocessor))
    if model.config.non_negative:  # The floor cuts off a part of the trend.
        network, batches = model.model.eval(), model.datamodule.prepare_inference_dataloader(data)
        changes = [network.predict(batch) - network.predict(batch | {"trend": 0 * batch["trend"]}) for batch in batches]
        offsets *= (torch.cat(changes) / offsets.sum(1, keepdim=True)).nan_to_num(1).clamp(0, 1)
    names = [preprocessor.continuous[index] for index in extrapolator.column_indices]
    return pd.DataFrame(offsets.numpy(), columns=names)


def _merge_derived_features(values: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """Adds the values of derived features to those of their input columns, and drops the derived features."""
    sums = values.T.groupby(schema.get_layout().source_indices.numpy()).sum().T
    return sums.set_axis(values.columns[sums.columns], axis=1)


def _find_target_indices(model: TabularModel, target: object, row_count: int) -> Tensor:
    """Returns the index of the output to explain for each row, of shape (row_count,)."""
    if not model.datamodule.classes:
        if target is not None:
            raise ValueError(f"target={target!r} selects a class, but this is a regression model.")
        return torch.zeros(row_count, dtype=torch.long)
    classes = model.datamodule.classes[0]
    if not isinstance(target, list | np.ndarray | pd.Series | pd.Index | pd.Categorical | Tensor):
        target = [classes[-1] if target is None else target] * row_count
    if len(target) != row_count:
        raise ValueError(f"target has {len(target)} labels, but data has {row_count} rows.")
    return torch.from_numpy(labels.encode_classes(pd.Series(target, name=model.config.target[0]), classes))


def _contrast_logits(compute_head: Callable[..., dict[str, Tensor]], embeddings: list[Tensor]) -> dict[str, Tensor]:
    """Returns each logit minus the mean of the other logits, which is the log odds for two classes."""
    logits = compute_head(embeddings)["logits"]
    return {"logits": logits - (logits.sum(1, keepdim=True) - logits) / (logits.shape[1] - 1)}


@torch.no_grad()
def _embed_mean_rows(model: TabularModel, row_count: int) -> Tensor:
    schema = model.model.schema
    categorical = torch.full((row_count, len(schema.cardinalities)), UNKNOWN)
    return model.model.embed_input(
        {"continuous": torch.zeros(row_count, schema.continuous), "categorical": categorical}
    )


def prepare_captum_input(model: TabularModel, batches: Batches) -> tuple[Tensor, Tensor]:
    """Returns the embedded rows and the output indices to explain. pytorch-tabular uses each row's own label."""
    return torch.cat([model.model.embed_input(batch) for batch in batches]), model.target_indices


def sum_attributions_by_column(model: TabularModel, attributions: Tensor, *args: Any) -> Tensor:
    """Sums the attributions of the network inputs to shape (row_count, column_count).

    pytorch-tabular infers a column's inputs from the labeled rows, and ignores bins and missing-value indicators.
    """
    input_attributions = attributions.sum(1)
    input_attributions = input_attributions.sum(2) if input_attributions.ndim == 3 else input_attributions
    totals = input_attributions.new_zeros(len(input_attributions), model.model.schema.columns)
    return totals.index_add(1, model.model.backbone.input_to_column_index, input_attributions)


def compute_feature_importance(model: TabularModel) -> pd.DataFrame:
    """Returns the backbone's built-in importances, in the columns `Features` and `importance`.

    pytorch-tabular assigns the importances of bins and missing-value indicators to the wrong columns.
    """
    require_head(model, "feature_importance")
    encoders = [member.encoder for member in model.model.members]
    if encoders[0].input_to_column_index is None or not hasattr(encoders[0].backbone, "feature_importance_"):
        raise ValueError("This backbone has no built-in feature importances. Use `explain` instead.")
    input_importances = np.mean([encoder.backbone.feature_importance_ for encoder in encoders], axis=0)
    importance = pd.Series(input_importances).groupby(encoders[0].input_to_column_index.cpu().numpy()).mean()
    by_feature = pd.DataFrame([importance.to_numpy()], columns=model.datamodule.preprocessor.names)
    by_column = _merge_derived_features(by_feature, model.model.schema).iloc[0]
    return by_column.rename_axis("Features").reset_index(name="importance")
