"""The inference and evaluation methods of a trained `TabularModel`."""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_tabular import TabularModel
from torch import Generator, Tensor

from pt_core_plugin.config_utils import build_optional_config, patch_attribute
from pt_core_plugin.data.batching import concatenate_batches
from pt_core_plugin.data.frames import Source, is_source, to_pandas, validate_frame
from pt_core_plugin.data.sources import SourceTable
from pt_core_plugin.data.table import Batch, EncodedTable
from pt_core_plugin.integration import checkpoints
from pt_core_plugin.integration.arguments import bind_arguments, require_head, require_model
from pt_core_plugin.integration.batches import Batches
from pt_core_plugin.integration.isolation import preserve_global_state
from pt_core_plugin.methods.configs import KnockoffConfig
from pt_core_plugin.ops.threads import count_work, select_threads
from pt_core_plugin.samplers.corruption_source import SamplerSpec


def _map_batches(model: TabularModel, function: Callable[[Batch], Tensor], batches: Batches) -> np.ndarray:
    """Applies `function` to each batch, and writes the outputs to one array of shape (row_count, output_dim)."""
    device = model.model.eval().device

    @torch.no_grad()
    def apply_function(batch: Batch) -> np.ndarray:
        output = function({key: value.to(device) for key, value in batch.items()})
        return output.to(torch.promote_types(output.dtype, torch.float32)).cpu().numpy()

    with select_threads(count_work(model.model, len(batches.dataset))):
        return concatenate_batches(map(apply_function, batches), len(batches.dataset))


def _open_source(model: TabularModel, source: Source) -> SourceTable:
    return SourceTable(source, model.datamodule.preprocessor.input_columns, "The table")


def _map_rows(model: TabularModel, function: Callable[[Batch], Tensor], table: pd.DataFrame | Source) -> np.ndarray:
    """Encodes the rows of `table`, and applies `function` to them. A source is read batch by batch."""
    if not is_source(table):
        return _map_batches(model, function, model.datamodule.prepare_inference_dataloader(table))
    source = _open_source(model, table)
    return concatenate_batches((_map_rows(model, function, frame) for frame in source.iterate_frames()), len(source))


def embed(model: TabularModel, frame: pd.DataFrame | Source) -> pd.DataFrame:
    """Returns the embeddings of the rows of `frame`, as columns `code_0`, `code_1`, ... with the same index.

    For a Parquet path or a pyarrow dataset, the index holds the rows' positions.
    """
    require_model(model, "embed")
    table = to_pandas(frame)
    embeddings = _map_rows(model, model.model.featurize, table)
    index = table.index if isinstance(table, pd.DataFrame) else None
    return pd.DataFrame(embeddings, index, [f"code_{column}" for column in range(embeddings.shape[1])], copy=False)


def predict_logits(model: TabularModel, frame: pd.DataFrame | Source) -> np.ndarray:
    """Returns logits, or regression outputs before the inverse `target_transform`, of shape (row_count, output_dim)."""
    require_head(model, "predict_logits")
    require_model(model, "predict_logits")
    return _map_rows(model, model.model.predict, frame)


def predict_out_of_fold(model: TabularModel, ret_logits: bool = False) -> pd.DataFrame:
    """Predicts each labeled training row with the fold network that did not train on it. It requires `folds` > 1.

    The result has the columns of `predict`, including the logits if `ret_logits` is true.
    """
    require_model(model, "predict_out_of_fold")
    if model.config.get("folds", 1) == 1 or model.datamodule.table is None:
        raise ValueError("predict_out_of_fold needs a model with folds above 1 that still has its training rows.")
    dataset, objective = model.datamodule.train_dataset, model.model.objective
    batches = Batches(dataset, model.datamodule.inference_batch_size)
    output = _map_batches(
        model, lambda batch: objective.convert_to_prediction(objective.predict_held_out(batch)), batches
    )
    index = range(len(output)) if dataset.source is None else dataset.source.frame.index[dataset.source.positions]
    rows, logits = pd.DataFrame(index=index), torch.from_numpy(output)
    return format_predictions(model, rows, logits, [], {"logits": [logits]}, [], ret_logits, False, False)


def make_knockoff_augmentation(
    model: TabularModel, config: object = None, *, seed: int | None = None
) -> Callable[[Batch], Batch]:
    """Returns a function that copies a batch and replaces some values with knockoffs, like pytorch-tabular's `mixup`.

    Args:
        config: A `KnockoffConfig`. Its sampler is fitted on the training rows if the model does not have it yet.
        seed: The seed of the augmentation. The default is the model's seed.
    """
    require_model(model, "knockoff_augmentation")
    knockoffs = build_optional_config(KnockoffConfig, "config", config) or KnockoffConfig()
    sampler_spec, corruption_source = SamplerSpec(knockoffs.sampler, multi_column=True), model.model.corruption_source
    corruption_source.data_cache = model.datamodule.data_cache
    corruption_source.get_sampler(sampler_spec, torch.device("cpu"), progress=model.config.progress_bar != "none")
    generator = Generator().manual_seed(model.config.seed if seed is None else seed)

    def augment_batch(batch: Batch) -> Batch:
        rows = EncodedTable.from_batch(batch, corruption_source.schema)
        swapped, _ = corruption_source.corrupt(rows.to("cpu"), knockoffs.swap_probability, generator, sampler_spec)
        return {**batch, **swapped.to(rows.device).to_batch()}

    return augment_batch


def predict(model: TabularModel, test: pd.DataFrame | Source, *args: Any, **kwargs: Any) -> pd.DataFrame:
    """Predicts without gradients. pytorch-tabular builds an autograd graph, and crashes on a pretrained model."""
    require_head(model, "predict")
    require_model(model, "predict")
    if is_source(test):
        return pd.concat(predict(model, frame, *args, **kwargs) for frame in _open_source(model, test).iterate_frames())
    arguments = bind_arguments(TabularModel.predict, (validate_frame(test, [], "The frame"), *args), kwargs)
    with torch.no_grad(), warnings.catch_warnings(), ExitStack() as stack:
        stack.enter_context(select_threads(count_work(model.model, len(arguments["test"]))))
        warnings.filterwarnings("ignore", "`include_input_features` will", DeprecationWarning)
        if arguments.get("test_time_augmentation"):
            if arguments.get("ret_logits") or not model.model.backbone.capabilities.embeds_once:
                raise ValueError("test_time_augmentation cannot be used with ret_logits, TabNet or Stacking.")
            # pytorch-tabular sets the global seed, hooks only one member, and leaks the hook on an error.
            stack.enter_context(preserve_global_state())
            hooks = OrderedDict[int, Any]()
            for member in model.model.members:
                stack.enter_context(patch_attribute(member.encoder.embedding_layer, "_forward_hooks", hooks))
        return TabularModel.predict(model, **arguments)


def format_predictions(model: TabularModel, test: pd.DataFrame, *args: Any) -> pd.DataFrame:
    """Builds the result frame. pytorch-tabular applies the inverse target transform to untransformed input columns."""
    *outputs, include_input_features, is_probabilistic = args
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Classification prediction column|DataFrame is highly fragmented")
        predictions = TabularModel._format_predicitons(model, test, *outputs, False, is_probabilistic)
    return pd.concat([test, predictions], axis=1) if include_input_features else predictions


@preserve_global_state()
def evaluate(
    model: TabularModel,
    test: pd.DataFrame | None = None,
    test_loader: Batches | None = None,
    ckpt_path: str | Path | None = None,
    verbose: bool = True,
) -> list[dict[str, float]]:
    """Evaluates on the labeled rows. pytorch-tabular scores dummy labels if the target column is absent."""
    require_model(model, "evaluate")
    if test_loader is None:
        test_loader = model.datamodule.prepare_labeled_dataloader(test)
    elif getattr(test_loader.dataset, "source", None) is not None:
        test_loader = model.datamodule.prepare_labeled_dataloader(test_loader.dataset.data)
    evaluator, device = model, model.model.device
    if getattr(model, "trainer", None) is None:  # A loaded model runs on its current device.
        evaluator = copy.copy(model)
        evaluator.trainer = pl.Trainer(
            accelerator=device.type,
            devices=1,
            plugins=LightningEnvironment(),  # The autodetected SLURM environment rejects `srun --ntasks=2`.
            default_root_dir=checkpoints.get_root_directory(model.config, "evaluation"),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
    results = TabularModel.evaluate(evaluator, None, test_loader, ckpt_path, verbose)
    model.model.to(device)
    return results
