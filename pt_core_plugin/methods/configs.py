"""The configs that all methods share."""

from dataclasses import dataclass, field
from typing import Any

from pt_core_plugin.config_utils import check_choice, check_number
from pt_core_plugin.nn.backbones import build_backbone_config, get_backbone_capabilities, set_input_batch_norm
from pt_core_plugin.samplers import SAMPLERS

MODULE_SRC = "ssl_models.pt_core_plugin"
_DEFAULT_BACKBONE = {"layers": "256-256-256", "activation": "SiLU"}
_DEFAULT_BIN_COUNT = 8
_EMBEDDING_FIELDS = ("embedding_dims", "embedding_dropout", "batch_norm_continuous_input", "virtual_batch_size")


@dataclass
class KnockoffConfig:
    """The source of replacement values. A sampler's name, such as `"ddlk"`, can be passed in place of this config.

    Args:
        sampler: `"auto"`, `"conditional"`, `"gaussian"` or `"ddlk"`.
        swap_probability: The probability that `augmentation=` replaces a value of a training row.
    """

    sampler: str = "auto"
    swap_probability: float = 0.15

    def __post_init__(self) -> None:
        check_choice("sampler", self.sampler, ["auto", *SAMPLERS])
        check_number("swap_probability", self.swap_probability, 0, 1)


@dataclass
class EncoderSettings:
    """The fields that configure the encoder and its inputs.

    `quantile_scores`, `numeric_bins` and `column_scale` are on by default for every backbone that supports them.

    Args:
        encoder_config: The config of any pytorch-tabular backbone. The default has three dense layers of 256 units.
        embedding_dims: The cardinality and embedding size of each categorical column, for the default encoder.
        embedding_dropout: The dropout rate of the category embeddings, for the default encoder.
        batch_norm_continuous_input: Whether the encoder applies BatchNorm to the continuous inputs. It replaces the
            field of `encoder_config`, unless `quantile_scores` is given or `few_label_defaults` is `False`.
        virtual_batch_size: The ghost batch size of the default encoder's BatchNorm layers.
        quantile_scores: Whether continuous columns are scaled with their ranks as well as their z-scores.
        numeric_bins: The number of pieces in each continuous column's piecewise-linear encoding.
        column_scale: Whether each column has a feature gate: a learned scale with which the network can ignore it.
        subsets: The number of column subsets. With several, the embedding is the mean of the subsets' embeddings.
        overlap: The overlap of adjacent subsets, as a fraction of their length.
        text_cols: The names of the free-text columns. The `DataConfig` need not list them.
        few_label_defaults: `False` gives the plain network of `encoder_config`, and plain fine-tuning, as in the
            papers. A setting that is given explicitly still applies. `None` means `True`.
    """

    encoder_config: Any = None
    embedding_dims: Any = None
    embedding_dropout: float = 0.0
    batch_norm_continuous_input: bool = False
    virtual_batch_size: int | None = None
    quantile_scores: bool | None = None
    numeric_bins: int | None = None
    column_scale: bool | None = None
    subsets: int = field(default=1, kw_only=True)
    overlap: float = field(default=0.75, kw_only=True)
    text_cols: Any = field(default=None, kw_only=True)
    few_label_defaults: bool | None = field(default=None, kw_only=True)

    def resolve_defaults(self) -> None:
        """Sets the defaults that depend on other fields. A model calls this on its own copy of the config."""
        if self.encoder_config is None:
            settings = _DEFAULT_BACKBONE | {name: getattr(self, name) for name in _EMBEDDING_FIELDS}
            self.encoder_config = build_backbone_config("encoder_config", settings)
        is_enabled = self.few_label_defaults in (None, True)
        if self.quantile_scores is None:
            self.quantile_scores = is_enabled
            if is_enabled:
                # pytorch-tabular's configs enable it, but it amplifies an input that is nearly constant in few rows.
                set_input_batch_norm(self.encoder_config, self.batch_norm_continuous_input)
        capabilities = get_backbone_capabilities(self.encoder_config._model_name)
        has_bins_and_gates = is_enabled and capabilities.takes_bins_and_gates
        if self.numeric_bins is None:
            self.numeric_bins = _DEFAULT_BIN_COUNT if has_bins_and_gates else 0
        if self.column_scale is None:
            self.column_scale = has_bins_and_gates

    def _validate_encoder_settings(self) -> None:
        if self.encoder_config is not None:
            self.encoder_config = build_backbone_config("encoder_config", self.encoder_config)
        check_number("embedding_dropout", self.embedding_dropout, 0, 1)
        check_choice("quantile_scores", self.quantile_scores, [True, False, None])
        check_choice("few_label_defaults", self.few_label_defaults, [True, False, None])
        check_choice("column_scale", self.column_scale, [True, False, None])
        check_number("numeric_bins", self.numeric_bins, 0, 64, integer=True, optional=True)
        check_number("subsets", self.subsets, 1, 64, integer=True)
        check_number("overlap", self.overlap, 0, 1)
        if isinstance(self.text_cols, str):
            raise TypeError(f"text_cols must be a list of column names, got {self.text_cols!r}.")
        self.text_cols = None if self.text_cols is None else list(self.text_cols)
        is_optional = getattr(type(self), "learning_rate", None) is None
        check_number("learning_rate", getattr(self, "learning_rate", None), exclude_min=True, optional=is_optional)
        check_number("seed", getattr(self, "seed", None), 0, 2**32 - 1, integer=True)
