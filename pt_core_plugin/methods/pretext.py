"""The base class of the self-supervised methods, and the objective that computes their losses."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from pytorch_tabular.config import SSLModelConfig
from torch import Generator, Tensor, nn

from pt_core_plugin.config_utils import build_optional_config, to_builtin_types
from pt_core_plugin.data.table import Batch, EncodedTable, Schema
from pt_core_plugin.losses import cell_errors, compute_baseline_reconstruction
from pt_core_plugin.methods.configs import MODULE_SRC, EncoderSettings, KnockoffConfig
from pt_core_plugin.nn.backbones import build_backbone_config
from pt_core_plugin.nn.cell_head import CellHead
from pt_core_plugin.nn.decoder import Decoder
from pt_core_plugin.nn.encoder import Encoder, EncoderSpec
from pt_core_plugin.nn.stored_module import StoredModule
from pt_core_plugin.samplers.corruption_source import CorruptionSource, SamplerSpec
from pt_core_plugin.state import State, stored
from pt_core_plugin.training.objective import Loss

METHODS: dict[str, type["PretextConfig"]] = {}
_SCRIPT_MODULE_NAMES = {"__main__", "__mp_main__"}  # A subprocess runs a script again under another module name.


@dataclass
class PretextConfig(EncoderSettings, SSLModelConfig):
    """The base class of a self-supervised method. A subclass has its hyperparameters as fields, and defines `losses`.

    Defining a subclass registers it in `METHODS` under its class name.

    Args:
        decoder_config: The config of a backbone between the embedding and the linear output layer, or `None`.
        learning_rate: The learning rate of pretraining, and the default for fine-tuning. `None` means 0.001 in a
            `TabularModel` and 0.003 in the estimators. The predictors raise it to at most 0.006 on a narrow table.

    Attributes:
        is_row_wise: Whether each loss is a mean of per-row losses. If so, validation uses larger batches.
        is_denoising: Whether `denoise` restores swapped values, which imputation and anomaly scores require.
    """

    decoder_config: Any = None
    learning_rate: float | None = None
    _module_src: str = MODULE_SRC
    is_row_wise: ClassVar[bool] = False
    is_denoising: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        registered_module = METHODS.get(cls.__name__, cls).__module__
        if registered_module != cls.__module__ and not {registered_module, cls.__module__} & _SCRIPT_MODULE_NAMES:
            raise TypeError(
                f"{registered_module} already has a method named {cls.__name__}. Saved models identify their method "
                "by its class name, so choose another."
            )
        METHODS[cls.__name__] = cls

    def __post_init__(self) -> None:
        if inspect.get_annotations(type(self)) and "__dataclass_fields__" not in vars(type(self)):
            raise TypeError(f"{type(self).__name__} has fields, so it needs the @dataclass decorator.")
        self._config_name = type(self).__name__
        self._model_name = "PretextModel"
        self._validate_encoder_settings()
        if self.decoder_config is not None:
            self.decoder_config = build_backbone_config("decoder_config", self.decoder_config)
        if hasattr(self, "knockoffs"):
            self.knockoffs: Any = build_optional_config(KnockoffConfig, "knockoffs", self.knockoffs)
        super().__post_init__()

    def resolve_defaults(self) -> None:
        super().resolve_defaults()
        if self.learning_rate is None:
            self.learning_rate = SSLModelConfig.learning_rate

    def losses(self, model: "PretextObjective", rows: EncodedTable, generator: Generator) -> dict[str, Tensor]:
        """Computes the terms of the loss.

        Args:
            model: The encoder, decoder and heads, with `reconstruct` and `corrupt`.
            rows: A batch of clean rows.
            generator: The source of all randomness, on the device of `rows`.

        Returns:
            A scalar tensor for each term, by name.
        """
        raise NotImplementedError

    def weights(self) -> dict[str, float]:
        """Returns the weights of the terms by name. A term that is not listed has weight 1."""
        return {}

    def decoder_size(self, schema: Schema) -> int:
        """Returns the output size of `model.decoder`, or 0 for no decoder. The default fits a reconstruction."""
        return schema.width

    def build_heads(self, code_size: int, schema: Schema) -> dict[str, nn.Module]:
        """Returns the modules of `model.heads`, given the embedding size `code_size`. Fine-tuning discards them."""
        return {}

    def start_from(self, model: "PretextObjective", rows: EncodedTable) -> None:
        """Initializes any data-dependent state of the heads from a sample of the training rows."""

    def sampler_use(self) -> SamplerSpec | None:
        """Returns the sampler that `model.corrupt` uses. The default is the one that a `knockoffs` field names."""
        knockoffs = getattr(self, "knockoffs", None)
        return knockoffs and SamplerSpec(knockoffs.sampler, multi_column=True)

    def constant_output(self, model: "PretextObjective", rows: EncodedTable) -> Tensor:
        """Returns the best constant output of the decoder, of shape (decoder_size,)."""
        return compute_baseline_reconstruction(rows)

    def trivial_losses(
        self, trivial: "PretextObjective", rows: EncodedTable, generator: Generator
    ) -> dict[str, Tensor]:
        """Returns the baseline losses of a report. `trivial` is a model with constant embeddings and outputs."""
        return self.losses(trivial, rows, generator)

    def denoise(self, model: "PretextObjective", rows: EncodedTable) -> Tensor:
        """Returns the reconstruction of `rows`, of shape (row_count, schema.width)."""
        return model.reconstruct(rows)[:, : rows.schema.width]

    def column_errors(self, model: "PretextObjective", rows: EncodedTable) -> Tensor | None:
        """Returns the reconstruction errors of clean rows, of shape (row_count, column_count), or `None` for none."""
        if self.decoder_size(rows.schema) < rows.schema.width:
            return None
        return cell_errors(self.denoise(model, rows), rows)


@stored("pretext_objective")
class PretextObjective(StoredModule):
    """The networks of a self-supervised method, and its loss.

    Args:
        config: A flat config, in which pytorch-tabular's data, model and trainer configs are merged.
        schema: The columns of the rows.

    Attributes:
        method: The method's config, which defines the losses.
        encoder: The encoder, which fine-tuning keeps.
        decoder: The decoder, unless the method's `decoder_size` is 0.
        heads: The method's further modules by name.
        corruption_source: The source of replacement values.
        cell_head: The head for imputation and anomaly scores, if it is fitted. It is in the state dict, and further
            training discards it.
    """

    heads: Any
    cell_head: CellHead | None = None

    def __init__(self, config: Mapping[str, Any], schema: Schema) -> None:
        super().__init__()
        self.config, self.schema = to_builtin_types(config), schema
        if config["_config_name"] not in METHODS:
            raise ImportError(f"This model needs {config['_config_name']}. Import or define that class first.")
        method_class = METHODS[config["_config_name"]]
        # The config of an earlier release lacks the fields that were added since.
        field_names = [field.name for field in fields(method_class) if field.init and field.name in self.config]
        self.method = method_class(**{name: self.config[name] for name in field_names})
        self.encoder = Encoder(EncoderSpec.from_config(config, schema), applies_feature_gates=False)
        decoder_size, decoder_settings = self.method.decoder_size(schema), self.config["decoder_config"]
        if decoder_size:
            decoder_settings = decoder_settings and decoder_settings | {"batch_size": config["batch_size"]}
            self.decoder = Decoder(decoder_settings, self.encoder.output_dim, decoder_size)
        elif decoder_settings is not None:
            raise ValueError(f"{method_class.__name__} has no decoder, so it takes no decoder_config.")
        self.heads = nn.ModuleDict(self.method.build_heads(self.encoder.output_dim, schema))
        self.sampler_spec = self.method.sampler_use()
        sampler_specs = [self.sampler_spec] if self.sampler_spec else []
        self.corruption_source = CorruptionSource(schema, sampler_specs, config["seed"])

    @property
    def pass_count(self) -> int:
        """The number of forward passes for each row of a step. CORE adds one for each replaced column."""
        copy_count = getattr(self.method, "columns_per_row", 0)
        return 1 + (self.schema.columns if copy_count is None else copy_count)

    def get_arguments(self) -> State:
        return {"config": self.config, "schema": self.schema}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.cell_head is not None:
            destination.update({f"{prefix}cell_head.{name}": value for name, value in self.cell_head._asdict().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        keys = [f"{prefix}cell_head.{name}" for name in CellHead._fields]
        has_head = all(key in state_dict for key in keys)
        self.cell_head = CellHead(*(state_dict.pop(key).cpu() for key in keys)) if has_head else None
        super()._load_from_state_dict(state_dict, prefix, *args)

    def reconstruct(self, rows: EncodedTable) -> Tensor:
        """Returns decoder(encoder(rows))."""
        return self.decoder(self.encoder(rows))

    def corrupt(self, rows: EncodedTable, probability: float, generator: Generator) -> tuple[EncodedTable, Tensor]:
        """Replaces each value with that `probability`, using the method's sampler or else the marginal distributions.

        Returns:
            The corrupted rows, and the mask of the replaced values, of shape (row_count, column_count).
        """
        return self.corruption_source.corrupt(rows, probability, generator, self.sampler_spec)

    def compute_loss(self, batch: Batch, generator: Generator, step: int = 0) -> Loss:
        """Returns the weighted sum of the method's losses. It does not depend on the training `step`."""
        if self.training:
            self.cell_head = None
        terms = self.method.losses(self, EncodedTable.from_batch(batch, self.schema), generator)
        method_name = self.method._config_name
        if not isinstance(terms, dict) or any(term.ndim for term in terms.values()):
            raise TypeError(f"{method_name}.losses must return a dict of scalar tensors.")
        weights = self.method.weights()
        if unknown_names := sorted(name for name in weights if weights[name] and name not in terms):
            raise ValueError(f"{method_name}.weights names {unknown_names}, but the losses are {list(terms)}.")
        first, *others = (weights[name] * term if name in weights else term for name, term in terms.items())
        return Loss(sum(others, first), terms)

    compute_validation_loss = compute_loss

    @torch.no_grad()
    def initialize_from_data(self, rows: EncodedTable) -> None:
        """Sets the weights that depend on the data, given a sample of the training rows."""
        self.method.start_from(self, rows)
        if any(isinstance(module, Encoder) and module.capabilities.needs_first_pass for module in self.modules()):
            getattr(self, "decoder", nn.Identity())(self.encoder(rows))

    @torch.no_grad()
    def make_baseline_model(self, rows: EncodedTable) -> "PretextObjective":
        """Returns a copy with the same embedding for all rows, and with the best constant output for `rows`."""
        baseline = copy.deepcopy(self)
        baseline.corruption_source = self.corruption_source
        baseline.encoder.backbone.register_forward_hook(lambda module, inputs, output: torch.ones_like(output))
        if hasattr(self, "decoder"):
            constant = self.method.constant_output(self, rows)
            if len(constant) != self.decoder.output_dim:
                raise ValueError(f"{self.method._config_name} needs a constant_output of its decoder_size.")
            baseline.decoder.output.weight.zero_()
            baseline.decoder.output.bias.copy_(constant)
        return baseline
