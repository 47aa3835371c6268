"""pytorch-tabular's backbones: their configs, their construction, and a table of their capabilities."""

import copy
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from pytorch_tabular import models
from pytorch_tabular.config import InferredConfig, ModelConfig
from pytorch_tabular.models import BaseModel
from pytorch_tabular.utils import getattr_nested, nn_utils
from torch import Tensor, nn

from pt_core_plugin.config_utils import build_config, check_choice, load_config_dict, patch_attribute

_NODE_OUTPUT_DIM = 13  # NODE adds three outputs by default, which gives embeddings of size 16.
_DUMMY_HEAD = {"task": "regression", "head": "LinearHead", "head_config": {}, "loss": "MSELoss", "metrics": []}


@dataclass(frozen=True)
class BackboneCapabilities:
    """The differences between backbones. The defaults hold for most of them.

    Attributes:
        is_flat: Whether its input is one vector, rather than one token for each column.
        keeps_columns_apart: Whether each input or token derives from one column.
        takes_bins_and_gates: Whether its inputs can have a piecewise-linear encoding and feature gates.
        embeds_numbers: Whether its embedding layer takes the continuous columns. If not, the backbone takes them.
        embeds_once: Whether its embedding layer returns one tensor, to which noise can be added.
        is_perceptron: Whether it is a multilayer perceptron.
        is_slow: Whether it takes much longer than the FLOP count of its matrix products suggests.
        needs_first_pass: Whether its first forward pass initializes weights from the data, which requires float32.
        exports_to_onnx: Whether ONNX has all its operators.
        output_count_field: The config field that gives the number of concatenated outputs, if there are several.
        pool_output: The map from its output to an embedding, if that is not flattening.
    """

    is_flat: bool = True
    keeps_columns_apart: bool = True
    takes_bins_and_gates: bool = True
    embeds_numbers: bool = True
    embeds_once: bool = True
    is_perceptron: bool = False
    is_slow: bool = False
    needs_first_pass: bool = False
    exports_to_onnx: bool = True
    output_count_field: str | None = None
    pool_output: Callable[[Tensor], Tensor] | None = None

    @property
    def has_numeric_tokens(self) -> bool:
        """Whether its embedding layer returns one token for each continuous input."""
        return self.keeps_columns_apart and not self.is_flat


_CAPABILITIES = {
    "CategoryEmbeddingModel": BackboneCapabilities(is_perceptron=True),
    "GatedAdditiveTreeEnsembleModel": BackboneCapabilities(is_slow=True, output_count_field="num_trees"),
    "DANetModel": BackboneCapabilities(is_slow=True),
    "NODEModel": BackboneCapabilities(
        is_slow=True,
        needs_first_pass=True,
        exports_to_onnx=False,
        pool_output=lambda tree_outputs: tree_outputs.mean(1),
    ),
    "FTTransformerModel": BackboneCapabilities(is_flat=False),
    "AutoIntModel": BackboneCapabilities(is_flat=False),
    "TabTransformerModel": BackboneCapabilities(is_flat=False, keeps_columns_apart=False, embeds_numbers=False),
    "TabNetModel": BackboneCapabilities(
        is_flat=False, keeps_columns_apart=False, takes_bins_and_gates=False, embeds_once=False
    ),
    "StackingModel": BackboneCapabilities(
        is_flat=False,
        keeps_columns_apart=False,
        takes_bins_and_gates=False,
        embeds_once=False,
        is_slow=True,
        needs_first_pass=True,
    ),
}


def get_backbone_capabilities(model_name: str) -> BackboneCapabilities:
    return _CAPABILITIES.get(model_name, BackboneCapabilities())


def build_backbone_config(name: str, value: object) -> ModelConfig:
    """Returns a new config of a pytorch-tabular model, without a head.

    Args:
        name: The name of the parameter, for error messages.
        value: A config, a dict or a YAML path. `_config_name` selects the class, by default that of the perceptron.
    """
    classes = {key: cls for key, cls in vars(models).items() if key.endswith("Config") and key != "MDNConfig"}
    classes["StackingConfig"] = models.StackingModelConfig  # This is that config's own `_config_name`.
    if isinstance(value, ModelConfig) and not isinstance(value, models.MDNConfig):
        config = copy.deepcopy(value)
    else:
        settings = load_config_dict(name, value)
        if "layers" in settings:
            settings["layers"] = str(settings["layers"])  # YAML parses a single layer size as a number.
        class_name = settings.pop("_config_name", "CategoryEmbeddingModelConfig")
        check_choice(f"{name}._config_name", class_name, sorted(classes))
        config = build_config(classes[class_name], name, settings | {"task": "backbone", "head": None})
    config.head = config.head_config = None
    if isinstance(config, models.StackingModelConfig):
        config.model_configs = [build_backbone_config(name, member) for member in config.model_configs]
    return config


def set_input_batch_norm(config: ModelConfig, is_enabled: bool) -> None:
    """Sets `batch_norm_continuous_input` in the config, and in those of a Stacking config's backbones."""
    config.batch_norm_continuous_input = is_enabled
    for member_config in getattr(config, "model_configs", []):
        set_input_batch_norm(member_config, is_enabled)


def _check_backbone_identity(settings: Mapping[str, Any]) -> None:
    """pytorch-tabular calls whatever these fields name, so a saved file must not be able to name any function."""
    for key in ("_model_name", "_backbone_name"):
        target = getattr_nested(settings["_module_src"], settings[key]) if settings.get(key) else nn.Module
        if not (isinstance(target, type) and issubclass(target, nn.Module)):
            raise ValueError(f"{key}={settings[key]!r} in {settings['_module_src']!r} is not a torch module.")


def build_backbone_model(
    settings: Mapping[str, Any], continuous_dim: int, embedding_dims: list[tuple[int, int]]
) -> BaseModel:
    """Builds pytorch-tabular's supervised model with a dummy head. No other constructor supports all backbones.

    Args:
        settings: The fields of the backbone's config.
        continuous_dim: The number of continuous inputs.
        embedding_dims: The cardinality and the embedding size of each categorical column.
    """
    # FTTransformer's feature importances synchronize with the device in every pass, and cannot be deep-copied.
    no_importances = {"attn_feature_importance": False}
    config = {**settings, **_DUMMY_HEAD, **no_importances, "embedding_dims": None}
    config["model_configs"] = members = [member | no_importances for member in settings.get("model_configs", [])]
    inferred_config = InferredConfig(
        categorical_dim=len(embedding_dims),
        continuous_dim=continuous_dim,
        output_dim=settings.get("n_d", _NODE_OUTPUT_DIM),  # Only TabNet and NODE size their backbones by it.
        categorical_cardinality=[cardinality for cardinality, _ in embedding_dims],
        embedding_dims=embedding_dims,
    )
    for each in [settings, *members]:
        _check_backbone_identity(each)
    model_class = getattr_nested(settings["_module_src"], settings["_model_name"])
    # For any activation but ReLU, pytorch-tabular logs a warning about its own default initialization in each layer.
    with warnings.catch_warnings(), patch_attribute(nn_utils.logger, "disabled", True):
        warnings.filterwarnings("ignore", "Ignoring head config|virtual_batch_size|Initializing zero-element")
        return model_class(OmegaConf.create(config), inferred_config=OmegaConf.structured(inferred_config))
