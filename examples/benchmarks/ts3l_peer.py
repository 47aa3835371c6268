"""ts3l's methods on the speed benchmark's encoder of 300-100. It needs the `benchmarks` extra."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
import pytorch_lightning as pl
from torch.utils.data import Dataset
from ts3l import pl_modules
from ts3l.utils import TS3LDataModule, scarf_utils, subtab_utils, switchtab_utils, tabularbinning_utils, vime_utils
from ts3l.utils.backbone_utils import MLPBackboneConfig
from ts3l.utils.embedding_utils import IdentityEmbeddingConfig

from examples.benchmarks.peers import PLAIN_TRAINER, EpochTimer, encode_frame

Setup = tuple[pl.LightningModule, Dataset, Callable[..., Any] | None]  # module, dataset, collate function
_EPOCHS = 3


def _make_config(cls: type, frame: pd.DataFrame, **settings: Any) -> Any:
    column_count = frame.shape[1]
    backbone = MLPBackboneConfig(
        input_dim=column_count, hidden_dims=[300], output_dim=100, n_hiddens=2, use_batch_norm=False
    )
    task = {"task": "classification", "output_dim": 2, "loss_fn": "CrossEntropyLoss", "metric": "accuracy_score"}
    return cls(
        embedding_config=IdentityEmbeddingConfig(input_dim=column_count), backbone_config=backbone, **task, **settings
    )


def _make_dataset_arguments(frame: pd.DataFrame) -> dict[str, Any]:
    continuous = list(frame.select_dtypes("number"))
    return {
        "X": pd.DataFrame(encode_frame(frame).numpy(), columns=frame.columns),
        "continuous_cols": continuous,
        "category_cols": [name for name in frame if name not in continuous],
    }


def set_up_vime(frame: pd.DataFrame, labeled: pd.DataFrame | None = None) -> Setup:
    """Sets up pretraining or, with `labeled`, the second phase. ts3l's decoder has no hidden layer."""
    data = _make_dataset_arguments(frame)
    cardinalities = [frame[name].nunique() for name in data["category_cols"]]
    config = _make_config(
        vime_utils.VIMEConfig, frame, cat_cardinality=cardinalities, num_continuous=len(data["continuous_cols"]), K=3
    )
    model = pl_modules.VIMELightning(config)
    if labeled is None:
        return model, vime_utils.VIMEDataset(config=config, **data), None
    model.set_second_phase(freeze_encoder=False)
    data |= {"X": data["X"].loc[labeled.index], "Y": labeled["target"].to_numpy(), "unlabeled_data": data["X"]}
    dataset = vime_utils.VIMEDataset(config=config, is_second_phase=True, **data)
    return model, dataset, vime_utils.VIMESecondPhaseCollateFN()


def set_up_scarf(frame: pd.DataFrame) -> Setup:
    config = _make_config(
        scarf_utils.SCARFConfig, frame, pretraining_head_dim=100, dropout_rate=0.0, corruption_rate=0.6
    )
    return (
        pl_modules.SCARFLightning(config),
        scarf_utils.SCARFDataset(config=config, **_make_dataset_arguments(frame)),
        None,
    )


def set_up_subtab(frame: pd.DataFrame, *, use_similarity_losses: bool) -> Setup:
    config = _make_config(
        subtab_utils.SubTabConfig,
        frame,
        projection_dim=100,
        use_contrastive=use_similarity_losses,
        use_distance=use_similarity_losses,
    )
    return pl_modules.SubTabLightning(config), subtab_utils.SubTabDataset(**_make_dataset_arguments(frame)), None


def set_up_switchtab(frame: pd.DataFrame) -> Setup:
    """ts3l pairs each row with another, and the throughput counts both."""
    config = _make_config(switchtab_utils.SwitchTabConfig, frame)
    dataset = switchtab_utils.SwitchTabDataset(config=config, **_make_dataset_arguments(frame))
    return pl_modules.SwitchTabLightning(config), dataset, switchtab_utils.SwitchTabFirstPhaseCollateFN()


def set_up_binning(frame: pd.DataFrame) -> Setup:
    settings = {"decoder_dim": 300, "decoder_depth": 2, "dropout_rate": 0.0, "mask_type": "random", "p_m": 0.3}
    config = _make_config(tabularbinning_utils.TabularBinningConfig, frame, **settings)
    dataset = tabularbinning_utils.TabularBinningDataset(config=config, **_make_dataset_arguments(frame))
    collate = tabularbinning_utils.TabularBinningFirstPhaseCollateFN(config)
    return pl_modules.TabularBinningLightning(config), dataset, collate


def measure_throughput(setup: Callable[[], Setup], batch_size: int, worker_count: int) -> float:
    model, dataset, collate = setup()
    timer, row_count = EpochTimer(), len(dataset) * (2 if isinstance(model, pl_modules.SwitchTabLightning) else 1)
    data = TS3LDataModule(
        dataset, dataset, batch_size, train_sampler="random", n_jobs=worker_count, train_collate_fn=collate
    )
    pl.Trainer(max_epochs=_EPOCHS, callbacks=[timer], **PLAIN_TRAINER).fit(model, data)
    return timer.compute_throughput(row_count)


def select_fastest_run(setup: Callable[[], Setup], batch_size: int) -> Callable[[], float]:
    """Returns a timed run with the worker count that has the highest throughput."""
    runs = [
        partial(measure_throughput, setup, batch_size, worker_count)
        for worker_count in sorted({0, 2, os.cpu_count() or 2})
    ]
    return max(runs, key=lambda run: run())
