"""One split of a real table, on which the papers' methods are trained through the public interface."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd
from pytorch_tabular import TabularModel

from examples.common import build_model, make_data_config, make_mlp_config, make_trainer_config
from pt_core_plugin import ContextEncoderConfig, COREConfig, GaussianDAEConfig, SemiSupervisedConfig, VIMEConfig

PRETEXT_CONFIGS = {
    "core": COREConfig,
    "vime": partial(VIMEConfig, mask_label="drawn", reconstruct="all"),
    "dae": GaussianDAEConfig,
    "context": ContextEncoderConfig,
}


@dataclass
class Study:
    """The defaults are the CORE paper's networks."""

    unlabeled: pd.DataFrame
    train: pd.DataFrame
    validation: pd.DataFrame
    test: pd.DataFrame
    seed: int
    metric: str = "accuracy"
    encoder: str | None = "300-100"  # None is the plugin's default encoder.
    decoder: str | None = "300"
    head: str = "300"
    normalize: bool = True
    pretraining: dict[str, Any] = field(default_factory=lambda: {"batch_size": 500, "max_epochs": 40})
    pretraining_learning_rate: float = 0.004
    training: dict[str, Any] = field(
        default_factory=lambda: {"batch_size": 100, "max_epochs": 60, "early_stopping_patience": 8}
    )
    _pretrained: dict[str, TabularModel] = field(default_factory=dict)
    _datamodules: dict[str, Any] = field(default_factory=dict)  # They cache the fitted samplers.

    def _build_model(self, config: Any, settings: dict[str, Any]) -> TabularModel:
        validation_split = 0.1 if config.task == "ssl" else 0
        data = make_data_config(
            self.train, normalize_continuous_features=self.normalize, validation_split=validation_split
        )
        return build_model(config, data, seed=self.seed, **settings)

    def get_pretrained_model(self, method: str, **settings: Any) -> TabularModel:
        key = repr((method, sorted(settings.items())))
        if key not in self._pretrained:
            layers = {"encoder_config": self.encoder, "decoder_config": self.decoder}
            networks = {name: make_mlp_config(sizes) for name, sizes in layers.items() if sizes}
            config = PRETEXT_CONFIGS[method](
                **networks,
                few_label_defaults=self.encoder is None,
                learning_rate=self.pretraining_learning_rate,
                **settings,
            )
            model = self._pretrained[key] = self._build_model(config, {"early_stopping": None, **self.pretraining})
            if "pretrain" not in self._datamodules:
                self._datamodules["pretrain"] = model.prepare_dataloader(self.unlabeled)
            model.pretrain(None, datamodule=self._datamodules["pretrain"])
        return self._pretrained[key]

    def run(
        self,
        pretext: dict[str, Any] | None = None,
        consistency: dict[str, Any] | None = None,
        freeze: bool = False,
        learning_rate: float = 0.001,
        network: list[str] | None = None,
        label_fraction: float = 1,
    ) -> dict[str, float]:
        """Trains one model, and returns its validation and test scores.

        Args:
            network: The encoder's and head's layers, for a supervised baseline.
            label_fraction: The fraction of the training and validation labels to use.
        """
        train, validation = (frame.head(round(label_fraction * len(frame))) for frame in (self.train, self.validation))
        encoder, head = network or (self.encoder, self.head)
        task = "regression" if self.metric == "mean_squared_error" else "classification"
        common_settings = {
            "task": task,
            "head_config": {"layers": head},
            "metrics": [self.metric],
            "consistency": consistency,
            "learning_rate": learning_rate,
            "few_label_defaults": False,
        }
        unlabeled = self.unlabeled if consistency else None
        if pretext:
            model = self.get_pretrained_model(**pretext).create_finetune_model(
                train=train,
                validation=validation,
                unlabeled=unlabeled,
                trainer_config=make_trainer_config(**self.training),
                seed=self.seed,
                **common_settings,
            )
            model.finetune(freeze_backbone=freeze)
        else:
            model, key = (
                self._build_model(
                    SemiSupervisedConfig(encoder_config=make_mlp_config(encoder), **common_settings), self.training
                ),
                repr((label_fraction, bool(consistency))),
            )
            if key not in self._datamodules:
                self._datamodules[key] = model.prepare_dataloader(train, validation, unlabeled=unlabeled)
            model.fit(None, datamodule=self._datamodules[key])
        frames = {"validation": validation, "test": self.test}
        return {name: model.evaluate(frame, verbose=False)[0][f"test_{self.metric}"] for name, frame in frames.items()}
