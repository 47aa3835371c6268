"""The config of every model that trains on labels, fine-tuned or from scratch."""

from dataclasses import dataclass, field
from typing import Any

from pytorch_tabular.config import ModelConfig
from pytorch_tabular.models.common.heads import LinearHeadConfig
from torch import nn

from pt_core_plugin.config_utils import (
    build_config,
    build_optional_config,
    check_choice,
    check_number,
    to_builtin_types,
)
from pt_core_plugin.methods.configs import MODULE_SRC, EncoderSettings, KnockoffConfig
from pt_core_plugin.methods.consistency import ConsistencyConfig
from pt_core_plugin.training.metrics import build_metrics


@dataclass
class SemiSupervisedConfig(EncoderSettings, ModelConfig):
    """Trains any pytorch-tabular backbone with `fit(train, unlabeled=...)`, without pretraining.

    Args:
        task: `"classification"` or `"regression"`.
        consistency: The loss on unlabeled rows, or `None` for none. The default is `ConsistencyConfig()`, unless
            `augmentation` is given.
        augmentation: A `KnockoffConfig` whose samples replace some values of the labeled rows.
        backbone_learning_rate: The learning rate of the encoder. The default is `learning_rate`.
        folds: The number of networks. With several, each is validated on the fold that it does not train on, and
            their outputs are averaged.
        weigh_columns: Whether the feature gates start at the columns' importances in a small forest. This helps if few
            columns are relevant. It needs `column_scale`.
        teacher: Whether the network also learns the predictions of a stacked ensemble of kernel, tree and linear
            learners on unlabeled rows. It needs one target.
        non_negative: Whether regression predictions are clipped at 0, or just above 0 if all labels are positive.
    """

    consistency: Any = "default"
    augmentation: Any = None
    backbone_learning_rate: float | None = None
    folds: int = 1
    weigh_columns: bool = False
    teacher: bool = field(default=False, kw_only=True)
    non_negative: bool = field(default=False, kw_only=True)
    _module_src: str = MODULE_SRC
    _model_name: str = "PredictorModel"
    _config_name: str = "SemiSupervisedConfig"

    def __post_init__(self) -> None:
        check_choice("task", self.task, ["classification", "regression"])
        check_choice("head", self.head, ["LinearHead"])
        self._validate_encoder_settings()
        self.head_config: Any = to_builtin_types(build_config(LinearHeadConfig, "head_config", self.head_config or {}))
        self.augmentation = build_optional_config(KnockoffConfig, "augmentation", self.augmentation)
        if self.consistency != "default":
            self.consistency = build_optional_config(ConsistencyConfig, "consistency", self.consistency)
        check_number("backbone_learning_rate", self.backbone_learning_rate, optional=True)
        check_number("folds", self.folds, 1, 32, integer=True)
        check_choice("weigh_columns", self.weigh_columns, [True, False])
        check_choice("teacher", self.teacher, [True, False])
        check_choice("non_negative", self.non_negative, [True, False] if self.task == "regression" else [False])
        if self.metrics:
            build_metrics(self.metrics, self.metrics_params, self.metrics_prob_input)
        if self.target_range is not None and self.task == "classification":
            raise ValueError("target_range limits regression outputs, so it cannot be used with task='classification'.")
        loss: Any = getattr(self, "loss", None)
        is_torch_class = isinstance(loss, type) and vars(nn).get(loss.__name__) is loss
        self.loss = loss.__name__ if is_torch_class else loss
        if self.loss is not None and not (isinstance(self.loss, str) and hasattr(nn, self.loss)):
            raise ValueError(f"loss must name a class of torch.nn, got {self.loss!r}.")
        super().__post_init__()

    def resolve_defaults(self) -> None:
        super().resolve_defaults()
        if self.consistency == "default":
            self.consistency = None if self.augmentation else ConsistencyConfig()
        if self.weigh_columns and not self.column_scale:
            raise ValueError("weigh_columns=True needs an encoder with column_scale=True.")
