"""The subclass of pytorch-tabular's data module. docs/design.md lists the reused and the overridden methods."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from omegaconf import DictConfig
from pytorch_tabular.categorical_encoders import OrdinalEncoder
from pytorch_tabular.config import InferredConfig
from sklearn.base import TransformerMixin
from sklearn.preprocessing import FunctionTransformer, LabelEncoder

from pt_core_plugin.data.frames import FrameSubset, Source, is_source, validate_frame
from pt_core_plugin.data.sources import SourceTable
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.integration.batches import Batches, ShuffledBatches, StreamedBatches
from pt_core_plugin.integration.configuration import make_preprocessor, trains_on_unlabeled
from pt_core_plugin.integration.splitting import select_labeled_rows, select_weights, split_rows
from pt_core_plugin.integration.streaming import RowStream
from pt_core_plugin.integration.target_encoding import TargetEncodingDatamodule
from pt_core_plugin.methods.pretext import METHODS
from pt_core_plugin.nn.backbones import get_backbone_capabilities
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.samplers.corruption_source import TrainingDataCache
from pt_core_plugin.training.dataset import Dataset

_MLP_INFERENCE_BATCH_SIZE = 2048
_MAX_PRETRAINING_SAMPLE_ROW_COUNT = 200_000


@dataclass
class InferredColumns(InferredConfig):
    """Adds the remaining fields of a `Schema`."""

    incomplete_columns: list[int] = field(default_factory=list)
    derived_sources: list[int] = field(default_factory=list)
    component_ranges: list[list[int]] = field(default_factory=list)


class Datamodule(TargetEncodingDatamodule):
    """Stores the encoded rows in one float32 table, and never copies the user's frame.

    pytorch-tabular's data module splits by index label, reads row by row, and passes missing values to the network.

    Args:
        train: The training frame, or `None` if `set_data` will supply the rows or only inference is needed. In
            pretraining it may be a source, of which the table holds a sample, and `stream` reads all rows.
        config: The merged config of the model.
        preprocessor: The preprocessor that pretraining fitted. By default, `setup` fits a new one.
        unlabeled: A frame, a source that is sampled, or rows that `preprocessor` has encoded.
        groups, sample_weight: The name of a column of `train`, or one value per row.
        **kwargs: The other arguments of `TabularDatamodule`.
    """

    train: pd.DataFrame | None
    validation: pd.DataFrame | None

    def __init__(
        self,
        train: pd.DataFrame | Source | None,
        config: DictConfig,
        preprocessor: TabularPreprocessor | None = None,
        unlabeled: pd.DataFrame | Source | EncodedTable | None = None,
        groups: object = None,
        sample_weight: object = None,
        **kwargs: Any,
    ) -> None:
        self.preprocessor = preprocessor or make_preprocessor(config, kwargs["seed"])
        self.classes = []
        super().__init__(train=train, config=config, **kwargs | {"cache_data": "memory", "copy_data": False})
        self.target: list[str] = [] if config.task == "ssl" else list(config.target)
        self.unlabeled: Any = unlabeled  # `setup` replaces a source or a frame with the encoded rows.
        self.groups, self.sample_weight = groups, sample_weight
        self.target_transforms = None
        self.extrapolators = []
        self.data_cache: TrainingDataCache | None = None
        self.stream: RowStream | None = None
        self.held_out_dataset: Dataset | None = None
        self.train_positions: np.ndarray | None = None  # in the user's frame, which `train_sampler` indexes
        self.cache_mode, self._fitted = self.CACHE_MODES.INFERENCE, train is None

    def setup(self, stage: str | None = None) -> None:
        """Splits and encodes the frames. Later calls have no effect."""
        if self._fitted:
            return
        columns = self.preprocessor.input_columns
        source = self._sample_sources()
        encoded = self.unlabeled if isinstance(self.unlabeled, EncodedTable) else None
        tables = {"train": self.train, "validation": self.validation, "unlabeled": None if encoded else self.unlabeled}
        frames = {name: validate_frame(frame, columns, name) for name, frame in tables.items() if frame is not None}
        split = split_rows(self.config, self.seed, columns, **frames, groups=self.groups)
        if split.fold is not None and self.train_sampler is not None:
            raise ValueError("train_sampler cannot be combined with folds above 1.")
        self.train_positions = None if self.train_sampler is None else split.train.positions

        table = self._fit_encode_features([split.train, *split.unlabeled])
        if encoded is not None:
            table = table.like(torch.cat([table.values, encoded.values]))
        targets = self._fit_encode_targets([subset for subset in (split.train, split.validation) if subset is not None])
        train = Dataset(table[: len(split.train.positions)], targets[0], split.fold, split.train, group=split.group)
        self.extrapolators = self._fit_extrapolators(train)
        held_out = None if split.validation is None else self._make_dataset(split.validation, targets[1])
        if self.sample_weight is not None:
            train.weight = select_weights(split.train, self.sample_weight)
            if held_out and split.validation and split.validation.frame is split.train.frame:
                held_out.weight = select_weights(split.validation, self.sample_weight)
        if source is not None and len(source) > len(split.train.frame):
            self.stream = RowStream(source, split, self.preprocessor)
        self.set_data(table, train, held_out, 0 if self.unlabeled is None else len(self.unlabeled))

    def _sample_sources(self) -> SourceTable | None:
        """Replaces each source of rows without labels with a random sample. Returns the source of `train`, if any."""
        columns, is_pretraining = self.preprocessor.input_columns, self.config.task == "ssl"
        if is_source(self.unlabeled):
            self.unlabeled = SourceTable(self.unlabeled, columns, "unlabeled").sample(self.seed)
        if is_pretraining and is_source(self.validation):
            validation = SourceTable(self.validation, columns, "validation")
            self.validation = validation.sample(self.seed, _MAX_PRETRAINING_SAMPLE_ROW_COUNT)
        if not (is_pretraining and is_source(self.train)):
            return None
        if self.train_sampler is not None or self.groups is not None:
            raise ValueError(
                "train_sampler and groups need train as a DataFrame. To hold out groups of a path or a dataset, "
                "pass their rows as validation."
            )
        source = SourceTable(self.train, columns, "train")
        self.train = source.sample(self.seed, _MAX_PRETRAINING_SAMPLE_ROW_COUNT)
        return source

    def _fit_encode_features(self, subsets: list[FrameSubset]) -> EncodedTable:
        """Encodes the training subset followed by the unlabeled subsets, and fits the preprocessor if necessary."""
        if self.preprocessor.is_fitted:
            self.preprocessor = self.preprocessor.refit_ignored_columns(subsets)
            return self.preprocessor.transform(subsets)
        # A category that occurs only in unlabeled rows is unseen, unless the network trains on those rows.
        category_subsets = subsets if trains_on_unlabeled(self.config) else subsets[:1]
        return self.preprocessor.fit_transform(subsets, category_subsets, derives_features=True)

    def set_data(self, table: EncodedTable, train: Dataset, held_out: Dataset | None, unlabeled_count: int) -> None:
        """Stores encoded rows, and releases the frames.

        Args:
            table: The training rows, followed by the unlabeled rows.
            train: The training dataset.
            held_out: The validation dataset. If it is `None`, `valid_loss` is computed on `train`.
            unlabeled_count: The number of rows at the end of `table` that came from the `unlabeled` argument.
        """
        self.data_cache, self.train_dataset, self.held_out_dataset = TrainingDataCache(table), train, held_out
        self.validation_dataset = train if held_out is None else held_out
        self.unlabeled = table[-unlabeled_count:] if unlabeled_count else None
        self.train = self.validation = self.groups = self.sample_weight = None
        self.cache_mode, self._fitted = self.CACHE_MODES.MEMORY, True

    @property
    def table(self) -> EncodedTable | None:
        """The training rows, followed by the unlabeled rows. It is `None` in an inference-only data module."""
        return None if self.data_cache is None else self.data_cache.rows

    def update_config(self, config: DictConfig) -> InferredColumns:
        """Returns the input and output dimensions of the network."""
        schema, class_counts = self.preprocessor.schema, [len(classes) for classes in self.classes]
        self._inferred_config = InferredColumns(
            categorical_dim=len(schema.cardinalities),
            continuous_dim=schema.continuous,
            output_dim=None if config.task == "ssl" else sum(class_counts) or len(config.target),
            output_cardinality=class_counts or None,
            categorical_cardinality=list(schema.cardinalities),
            incomplete_columns=list(schema.columns_with_missing),
            derived_sources=list(schema.derived_sources),
            component_ranges=[list(bounds) for bounds in schema.component_ranges],
        )
        return self._inferred_config

    _update_config = update_config

    def preprocess_data(self, data: pd.DataFrame, stage: str = "inference") -> tuple[pd.DataFrame, list[Hashable]]:
        """Returns the encoded frame and the names of the added features. `stage` is ignored: only `setup` fits."""
        self.setup()
        frame, names = validate_frame(data, self.preprocessor.input_columns, "data"), self.preprocessor.names
        subset = FrameSubset.from_frame(frame)
        has_targets = bool(self.target) and set(self.target) <= set(frame) and frame[self.target].notna().all(axis=None)
        dataset = self._make_dataset(subset, self._encode_targets(subset) if has_targets else None)
        encoded = pd.DataFrame(dataset.rows.values.numpy(), frame.index, names)
        encoded = encoded.astype(dict.fromkeys(names[dataset.rows.schema.continuous :], int))
        if dataset.target is not None:
            encoded[self.target] = dataset.target.numpy()
        return encoded, [name for name in names if name not in self.preprocessor.input_columns]

    def split_train_val(self, train: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Returns the training and validation rows of `train`, split by position."""
        split = split_rows(self.config, self.seed, self.preprocessor.input_columns, train)
        return train.take(split.train.positions), train.take(split.validation.positions if split.validation else [])

    def copy(self, train: pd.DataFrame, validation: pd.DataFrame | None = None, **kwargs: Any) -> "Datamodule":
        """Returns a data module with the same preprocessor and new rows. pytorch-tabular's modifies `self.config`."""
        config = DictConfig({**self.config, **(kwargs.pop("config_override", None) or {})})
        call_setup = kwargs.pop("call_setup", True)
        defaults = {"target_transform": self.target_transform_template, "seed": self.seed}
        clone = Datamodule(train, config, self.preprocessor, validation=validation, **defaults | kwargs)
        if call_setup:
            clone.setup()
        return clone

    def inference_only_copy(self) -> "Datamodule":
        """Returns a copy without training, validation or unlabeled rows."""
        clone = super().inference_only_copy()
        clone.data_cache = clone.held_out_dataset = clone.unlabeled = clone.train_sampler = clone.train_positions = None
        clone.stream = None
        return clone

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"trainer": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Datamodule":
        """Returns a shallow copy, because the rows are never modified."""
        return copy.copy(self)

    # The fitted preprocessing, as the attributes that pytorch-tabular's tools read.

    @property
    def categorical_encoder(self) -> OrdinalEncoder:
        encoder = OrdinalEncoder(cols=self.preprocessor.categorical)
        for name, categories in zip(self.preprocessor.categorical, self.preprocessor.categories, strict=False):
            indices = {category: index for index, category in enumerate(categories) if category is not None}
            encoder._mapping[name] = pd.Series(indices, name="value").to_frame()
        return encoder

    @property
    def label_encoder(self) -> list[LabelEncoder]:
        return [LabelEncoder().fit(pd.Series(classes)) for classes in self.classes]

    @property
    def continuous_transform(self) -> TransformerMixin | None:
        return self.preprocessor.scaling.transformer

    @property
    def scaler(self) -> FunctionTransformer:
        """The complete scaling of the continuous columns, including `continuous_transform`."""
        return FunctionTransformer(lambda values: self.preprocessor.scaling.transform(np.array(values, float)))

    # Data loaders.

    @property
    def inference_batch_size(self) -> int:
        """`batch_size`, increased for MLP backbones. Attention and tree backbones could run out of memory."""
        configs = [self.config.encoder_config, self.config.get("decoder_config")]
        is_dense = all(
            config is None or get_backbone_capabilities(config._model_name).is_perceptron for config in configs
        )
        return max(self.batch_size, _MLP_INFERENCE_BATCH_SIZE) if is_dense else self.batch_size

    @property
    def scoring_batch_size(self) -> int:
        """The batch size for evaluation. It is `batch_size` if the loss depends on the batch size."""
        is_row_wise = self.config.task != "ssl" or METHODS[self.config._config_name].is_row_wise
        return self.inference_batch_size if is_row_wise else self.batch_size

    def train_dataloader(self, batch_size: int | None = None) -> ShuffledBatches:
        loader_class = ShuffledBatches if self.stream is None else StreamedBatches
        return loader_class(self, batch_size or self.batch_size)

    def val_dataloader(self, batch_size: int | None = None) -> Batches:
        return Batches(self.validation_dataset, batch_size or self.scoring_batch_size)

    def prepare_inference_dataloader(
        self, df: pd.DataFrame, batch_size: int | None = None, copy_df: bool = True
    ) -> Batches:
        """Returns batches of features. Target columns are ignored, whereas pytorch-tabular fails on invalid ones."""
        subset = FrameSubset.from_frame(validate_frame(df, self.preprocessor.input_columns, "The frame"))
        return Batches(self._make_dataset(subset, None), batch_size or self.inference_batch_size)

    def prepare_labeled_dataloader(self, df: pd.DataFrame) -> Batches:
        """Returns batches of the rows that have every target."""
        frame = validate_frame(df, self.preprocessor.input_columns, "The frame")
        subset = select_labeled_rows(frame, self.config, "The frame")
        return Batches(self._make_dataset(subset, self._encode_targets(subset)), self.scoring_batch_size)
