"""Time the public interface and its baselines, on the same table, network, batch size, precision and device."""

import tempfile
import timeit
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from pytorch_tabular.ssl_models import DenoisingAutoEncoderConfig

from examples.benchmarks import peers
from examples.common import ResultCache, build_model, make_data_config, make_mlp_config, make_parser
from pt_core_plugin import (
    BinningConfig,
    ConsistencyConfig,
    COREConfig,
    SCARFConfig,
    SemiSupervisedConfig,
    SubTabConfig,
    SwitchTabConfig,
    VIMEConfig,
)

TimedRun = Callable[[], float]  # Returns the throughput in rows per second.
EPOCHS, ROUNDS = 4, 3
ENCODER = {"encoder_config": make_mlp_config("300-100"), "few_label_defaults": False}
DECODER = {"decoder_config": make_mlp_config("300")}
NETWORK = ENCODER | DECODER
VIME = VIMEConfig(**NETWORK, mask_label="drawn", reconstruct="all")
MINIMAL_TRAINER = {"checkpoints": None, "load_best": False, "early_stopping": None, "accelerator": peers.ACCELERATOR}


def make_table(shape: str, row_count: int) -> pd.DataFrame:
    """Returns correlated float32 columns. `"mixed"` has 20 of them and 8 categorical ones of 3 to 24 categories."""
    rng, column_count = np.random.default_rng(0), 28 if shape == "mixed" else int(shape)
    values = rng.standard_normal((row_count, column_count), np.float32)
    values += rng.standard_normal((row_count, 1), np.float32)
    frame = pd.DataFrame(values, columns=[f"x{index}" for index in range(column_count)], copy=False)
    for index in range(8 if shape == "mixed" else 0):
        frame[f"x{index}"] = pd.qcut(frame[f"x{index}"], 3 * index + 3, labels=False).astype(str)
    return frame


def add_target(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.assign(target=(frame.iloc[:, -1] > 0).astype(int))


def measure_best_throughputs(
    make_runs: Callable[[str, int], dict[str, TimedRun]], shape: str, batch_size: int
) -> dict[str, float]:
    """Returns each run's best throughput. The runs are interleaved, so that changes in machine load affect all."""
    runs = make_runs(shape, batch_size)
    rounds = pd.DataFrame([{name: run() for name, run in runs.items()} for _ in range(ROUNDS)])
    return rounds.max().to_dict()


def make_pretraining_run(
    config: Any, frame: pd.DataFrame, batch_size: int, epochs: int = EPOCHS, **settings: Any
) -> TimedRun:
    """Times `pretrain`. CORE's rounds share a data module, and therefore a fitted sampler.

    Each epoch validates on one batch, or on two rows for CORE, whose baseline has no validation.
    """
    frame = add_target(frame)
    model = partial(
        build_model,
        config,
        make_data_config(frame),
        batch_size=batch_size,
        max_epochs=epochs,
        **MINIMAL_TRAINER,
        **settings,
    )
    validation = frame.head(2 if isinstance(config, COREConfig) else batch_size)
    data = {"train": frame, "validation": validation}
    if isinstance(config, COREConfig):
        data = {"train": None, "datamodule": model().prepare_dataloader(**data)}

    def run() -> float:
        timer = peers.EpochTimer()
        model().pretrain(**data, callbacks=[timer])
        return timer.compute_throughput(len(frame))

    return run


def make_ts3l_run(method: str, frame: pd.DataFrame, batch_size: int, **settings: Any) -> TimedRun:
    from examples.benchmarks import ts3l_peer

    return ts3l_peer.select_fastest_run(partial(getattr(ts3l_peer, f"set_up_{method}"), frame, **settings), batch_size)


def make_vime_runs(shape: str, batch_size: int) -> dict[str, TimedRun]:
    frame = make_table(shape, min(batch_size * 100, 5000 if shape == "784" else 20_000))
    dae = DenoisingAutoEncoderConfig(
        encoder_config=ENCODER["encoder_config"], **DECODER, embedding_dropout=0.0, batch_norm_continuous_input=False
    )
    return {
        "ours": make_pretraining_run(VIME, frame, batch_size),
        "pytorch-tabular DAE": make_pretraining_run(dae, frame, batch_size),
        "bare loop": partial(peers.time_plain_vime, frame, batch_size, EPOCHS),
        "ts3l": make_ts3l_run("vime", frame, batch_size),
    }


def _make_runs_with_ts3l(
    config: Any, method: str, shape: str, batch_size: int, step_count: int = 10, **settings: Any
) -> dict[str, TimedRun]:
    """A ts3l epoch has `step_count` steps and no validation."""
    frame = make_table(shape, 20_000)
    ts3l_run = make_ts3l_run(method, frame.head(step_count * batch_size), batch_size, **settings)
    return {"ours": make_pretraining_run(config, frame, batch_size), "ts3l": ts3l_run}


def make_scarf_runs(shape: str, batch_size: int) -> dict[str, TimedRun]:
    """A ts3l step takes seconds, because it stores the product of every pair of embeddings. It uses no workers."""
    from examples.benchmarks import ts3l_peer

    frame = make_table(shape, 20_000)
    ts3l_run = partial(
        ts3l_peer.measure_throughput,
        partial(ts3l_peer.set_up_scarf, frame.head(batch_size)),
        batch_size,
        worker_count=0,
    )
    return {"ours": make_pretraining_run(SCARFConfig(**ENCODER), frame, batch_size), "ts3l": ts3l_run}


def make_subtab_runs(shape: str, batch_size: int) -> dict[str, TimedRun]:
    return _make_runs_with_ts3l(SubTabConfig(**ENCODER), "subtab", shape, batch_size, use_similarity_losses=False)


def make_contrastive_subtab_runs(shape: str, batch_size: int) -> dict[str, TimedRun]:
    config = SubTabConfig(**ENCODER, contrast=1, distance=1)
    return _make_runs_with_ts3l(config, "subtab", shape, batch_size, step_count=4, use_similarity_losses=True)


def make_switchtab_runs(shape: str, batch_size: int) -> dict[str, TimedRun]:
    """A ts3l batch has `batch_size` pairs of rows."""
    config = SwitchTabConfig(**ENCODER)
    double_batch_run = make_pretraining_run(config, make_table(shape, 20_000), 2 * batch_size)
    return _make_runs_with_ts3l(config, "switchtab", shape, batch_size) | {
        "ours, as many rows a step": double_batch_run
    }


def make_binning_runs(shape: str, batch_size: int) -> dict[str, TimedRun]:
    return _make_runs_with_ts3l(BinningConfig(**NETWORK), "binning", shape, batch_size)


def make_vime_bfloat16_runs(shape: str, batch_size: int) -> dict[str, TimedRun]:
    frame = make_table(shape, 20_000)
    return {
        "ours": make_pretraining_run(VIME, frame, batch_size, precision="bf16-mixed"),
        "float32": make_pretraining_run(VIME, frame, batch_size),
    }


def make_semi_supervised_vime_runs(shape: str, batch_size: int) -> dict[str, TimedRun]:
    """Unlabeled rows a second, with K = 3. Each of our steps also trains on a full batch of labeled rows."""
    frame = make_table(shape, max(batch_size * 20, 6400))
    train = add_target(frame)
    config = SemiSupervisedConfig("classification", **ENCODER, consistency=ConsistencyConfig("vime"))

    def run_plugin() -> float:
        timer = peers.EpochTimer()
        model = build_model(
            config, make_data_config(train), batch_size=batch_size, max_epochs=EPOCHS, **MINIMAL_TRAINER
        )
        model.fit(train, train.head(batch_size), unlabeled=frame, callbacks=[timer])
        return timer.compute_throughput(len(frame))

    return {"ours": run_plugin, "ts3l": make_ts3l_run("vime", frame, batch_size, labeled=train.head(len(train) // 4))}


def make_core_runs(shape: str, batch_size: int) -> dict[str, TimedRun]:
    """The plugin's times include sampling the replacements, and the baseline's do not."""
    is_wide = shape == "784"
    frame = make_table(shape, 4000 if is_wide else 15_000)
    subset = frame.head(batch_size if is_wide else 4000)

    def make_exact_run(sampler: str) -> TimedRun:
        return make_pretraining_run(
            COREConfig(**NETWORK, knockoffs=sampler, columns_per_row=None), subset, batch_size, 3
        )

    return {
        "ours": make_pretraining_run(COREConfig(**NETWORK), frame, batch_size),
        "ours, exact with gaussian": make_exact_run("gaussian"),
        "ours, exact with conditional": make_exact_run("conditional"),
        "per-column loop": partial(peers.time_per_column_core, subset, batch_size, 3),
    }


def _measure_call_throughput(call: Callable[[pd.DataFrame], Any], frame: pd.DataFrame) -> float:
    return len(frame) / min(timeit.repeat(lambda: call(frame), number=1, repeat=1 if len(frame) > 1 else 10))


def make_inference_runs(shape: str, batch_size: int, row_count: int = 100_000) -> dict[str, TimedRun]:
    """`ours` is the slower of `predict` and `embed`."""
    frame, train = make_table(shape, max(row_count, 1000)).head(row_count), add_target(make_table(shape, 1000))
    run = {"batch_size": batch_size, "max_epochs": 1, **MINIMAL_TRAINER}
    baseline, ours = (
        build_model(
            make_mlp_config("300-100", task="classification", head="LinearHead"), make_data_config(train), **run
        ),
        build_model(VIME, make_data_config(train), **run),
    )
    baseline.fit(train)
    ours.pretrain(train)
    finetuned = ours.create_finetune_model("classification", train=train)
    return {
        "ours": lambda: min(
            _measure_call_throughput(finetuned.predict, frame), _measure_call_throughput(ours.embed, frame)
        ),
        "pytorch-tabular predict": partial(_measure_call_throughput, baseline.predict, frame),
    }


def make_one_row_inference_runs(shape: str, batch_size: int) -> dict[str, TimedRun]:
    return make_inference_runs(shape, batch_size, row_count=1)


SHAPES = ["28", "784", "mixed"]
_DEFAULT_SIZE, _ALL_SIZES = [("28", 500)], [(shape, 500) for shape in SHAPES]
# Each case's function, and its pairs of table shape and batch size.
CASES = {
    "vime": (make_vime_runs, [("28", 64), *_ALL_SIZES]),
    "scarf": (make_scarf_runs, _DEFAULT_SIZE),
    "subtab": (make_subtab_runs, _DEFAULT_SIZE),
    "subtab_with_ties": (make_contrastive_subtab_runs, _DEFAULT_SIZE),
    "switchtab": (make_switchtab_runs, _DEFAULT_SIZE),
    "binning": (make_binning_runs, _DEFAULT_SIZE),
    "vime_bfloat16": (make_vime_bfloat16_runs, _DEFAULT_SIZE),
    "semi_supervised_vime": (make_semi_supervised_vime_runs, _DEFAULT_SIZE),
    "core": (make_core_runs, _ALL_SIZES),
    "inference": (make_inference_runs, _ALL_SIZES),
    "one_row_inference": (make_one_row_inference_runs, _ALL_SIZES),
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--cases", nargs="+", default=[*CASES])
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    results, records = ResultCache(args.out.resolve() / "speed.jsonl"), []
    # pytorch-tabular's models write files to the working directory.
    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        for name, (make_runs, settings) in CASES.items():
            for shape, batch_size in settings:
                if name in args.cases and shape in args.shapes:
                    key = {"case": name, "columns": shape, "batch": batch_size, "threads": args.threads}
                    rates = results.get_or_compute(
                        partial(measure_best_throughputs, make_runs, shape, batch_size), **key
                    )
                    ours = [method for method in rates if method.startswith("ours")]
                    for our_method in ours:
                        ratios = [
                            f"{rates[our_method] / rate:.2f}x {method}"
                            for method, rate in rates.items()
                            if method not in (*key, *ours)
                        ]
                        records.append(
                            key | {"what": our_method, "rows/s": round(rates[our_method]), "ratios": ", ".join(ratios)}
                        )
    print(pd.DataFrame(records).to_string(index=False))


if __name__ == "__main__":
    main()
