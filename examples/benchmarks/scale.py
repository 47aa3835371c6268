"""Time and memory up to ten million rows, with exact CORE on a wide table, and with long texts.

With --streaming: time and memory on 30 million rows in Parquet files, and accuracy on tables that are sorted by class.
"""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from examples.benchmarks.speed import MINIMAL_TRAINER, NETWORK, VIME, make_table
from examples.common import ResultCache, build_model, make_data_config, make_parser, silence_logs
from examples.datasets import load_table
from pt_core_plugin import COREConfig, SemiSupervisedClassifier, VIMEConfig, read_batches
from pt_core_plugin.integration import datamodule, streaming

FIT_ROW_COUNT, LABEL_COUNT, WORDS_PER_TEXT, VOCABULARY_SIZE = 50_000, 500, 100, 50_000
STREAMED_ROW_COUNT, VALIDATION_ROW_COUNT = 30_000_000, 10_000
FILE_COUNTS, TRAINED_FILE_COUNT = (1, 30, 3000), 30
SORTED_TABLES, SEEDS, ACCURACY_STEP_COUNT = ("letter", "covertype", "magic"), range(3), 1000
WINDOW_COUNT = 10  # as with 30 million rows of 28 columns


def _get_resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def _get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def measure_time_and_memory(row_count: int, shape: str = "28", config: object = VIME) -> dict[str, float]:
    """Measures one epoch and one `embed` call. Memory excludes the libraries, the frame and the embeddings."""
    silence_logs()
    frame = make_table(shape, row_count)
    model = build_model(config, make_data_config(frame.head()), batch_size=500, max_epochs=1, **MINIMAL_TRAINER)
    initial_megabytes, start = _get_resident_megabytes(), time.perf_counter()
    model.pretrain(frame)
    pretraining_end, peak = time.perf_counter(), _get_peak_megabytes() - initial_megabytes
    embeddings = model.embed(frame).to_numpy()
    return {
        "pretrain seconds": pretraining_end - start,
        "embed seconds": time.perf_counter() - pretraining_end,
        "table MB": frame.size * 4 / 1e6,
        "peak MB": max(peak, _get_peak_megabytes() - initial_megabytes - embeddings.nbytes / 1e6),
    }


def make_text_table(row_count: int) -> pd.DataFrame:
    """Returns one column of texts, whose random words follow Zipf's law."""
    random = np.random.default_rng(0)
    letters, lengths = list("abcdefghijklmnopqrstuvwxyz"), random.integers(2, 10, VOCABULARY_SIZE)
    vocabulary = np.array(["".join(random.choice(letters, length)) for length in lengths], object)
    frequencies = 1 / np.arange(1, VOCABULARY_SIZE + 1)
    word_indices = random.choice(VOCABULARY_SIZE, (row_count, WORDS_PER_TEXT), p=frequencies / frequencies.sum())
    return pd.DataFrame({"text": [" ".join(vocabulary[indices]) for indices in word_indices]})


def measure_estimator_fit(has_text: bool) -> dict[str, float]:
    """Measures a default classifier's fit on 28 numeric columns or on one text column. Memory is the process's."""
    frame = make_text_table(FIT_ROW_COUNT) if has_text else make_table("28", FIT_ROW_COUNT)
    scores = frame["text"].str.len() if has_text else frame.iloc[:, 0]
    labels = (scores > scores.median()).iloc[:LABEL_COUNT].reindex(frame.index)
    start, cpu_start = time.perf_counter(), time.process_time()
    SemiSupervisedClassifier(random_state=0, progress=False).fit(frame, labels)
    seconds = {"fit seconds": time.perf_counter() - start, "CPU seconds": time.process_time() - cpu_start}
    return seconds | {"peak MB": _get_peak_megabytes()}


def write_files(directory: str, file_count: int) -> None:
    """Writes the streamed table, sorted by its first column, with one row group in each file."""
    file_size = STREAMED_ROW_COUNT // file_count
    frame = make_table("28", STREAMED_ROW_COUNT).sort_values("x0", ignore_index=True)
    for start in range(0, len(frame), file_size):
        frame[start : start + file_size].to_parquet(f"{directory}/{start:08}.parquet", row_group_size=file_size)


def measure_epoch(directory: str, is_streamed: bool) -> dict[str, float]:
    """Measures `pretrain` with one epoch. The time of loading a frame is excluded. Memory excludes the libraries."""
    silence_logs()
    validation, initial_megabytes = make_table("28", VALIDATION_ROW_COUNT), _get_resident_megabytes()
    model = build_model(VIME, make_data_config(validation), batch_size=500, max_epochs=1, **MINIMAL_TRAINER)
    train = directory if is_streamed else pd.read_parquet(directory)
    start = time.process_time()
    model.pretrain(train, validation)
    result = {"CPU seconds": time.process_time() - start, "peak MB": _get_peak_megabytes() - initial_megabytes}
    if is_streamed:
        start = time.process_time()
        for frame in read_batches(directory):
            model.embed(frame)
        result["embed CPU seconds"] = time.process_time() - start
        result["peak MB with embed"] = _get_peak_megabytes() - initial_megabytes
    return result


def measure_reading(directory: str) -> dict[str, float]:
    """Measures the setup and one epoch of the data loader, without training.

    The shuffle ratio is the standard deviation of the sorted column's batch means, over that of a perfect shuffle.
    """
    silence_logs()
    validation, initial_megabytes = make_table("28", VALIDATION_ROW_COUNT), _get_resident_megabytes()
    model, start = build_model(VIME, make_data_config(validation), batch_size=500), time.process_time()
    loader = model.prepare_dataloader(directory, validation).train_dataloader()
    setup_end = time.process_time()
    batch_means = [batch["continuous"][:, 0].mean().item() for batch in loader]
    return {
        "setup CPU seconds": setup_end - start,
        "epoch CPU seconds": time.process_time() - setup_end,
        "peak MB": _get_peak_megabytes() - initial_megabytes,
        "shuffle ratio": float(np.std(batch_means) * np.sqrt(loader.batch_size)),
    }


def measure_on_files(measure: Callable[[str], dict[str, float]], file_count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        run_in_new_process(partial(write_files, directory, file_count))
        return run_in_new_process(partial(measure, directory))


def measure_sorted_accuracy(frame: pd.DataFrame, seed: int) -> dict[str, float]:
    """Returns the test accuracy of a linear model on the embeddings, after pretraining on rows sorted by class.

    The sample and the window are reduced to a tenth of the table, because it would otherwise be loaded whole.
    """
    train, test = train_test_split(frame, test_size=0.25, stratify=frame["target"], random_state=seed)
    labeled, unlabeled = train[:LABEL_COUNT], train.sort_values("target").drop(columns="target")
    settings = {"batch_size": 256, "max_epochs": round(ACCURACY_STEP_COUNT * 256 / len(train)), "seed": seed}

    def score_pretraining(rows: pd.DataFrame | Path, **arguments: object) -> float:
        model = build_model(VIMEConfig(), make_data_config(frame, validation_split=0), **settings | MINIMAL_TRAINER)
        model.pretrain(rows, labeled, **arguments)
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        return probe.fit(model.embed(labeled), labeled["target"]).score(model.embed(test), test["target"])

    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(datamodule, "_MAX_PRETRAINING_SAMPLE_ROW_COUNT", len(train) // WINDOW_COUNT),
        mock.patch.object(streaming, "_MAX_WINDOW_ROW_COUNT", len(train) // WINDOW_COUNT),
    ):
        path = Path(directory, "sorted.parquet")
        unlabeled.to_parquet(path)
        return {
            "in memory": score_pretraining(unlabeled),
            "streamed": score_pretraining(path),
            "not shuffled": score_pretraining(unlabeled, train_sampler=range(len(unlabeled))),
        }


def run_in_new_process(function: Callable[[], Any]) -> Any:
    """Calls `function` in a new process, which has its own peak memory."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function)


def run_streaming_cases(results: ResultCache, data_directory: Path | None) -> None:
    for is_streamed in (False, True):
        case = partial(measure_on_files, partial(measure_epoch, is_streamed=is_streamed), TRAINED_FILE_COUNT)
        print(results.get_or_compute(case, streamed=is_streamed))
    for file_count in FILE_COUNTS:
        print(results.get_or_compute(partial(measure_on_files, measure_reading, file_count), files=file_count))
    records = []
    for name in SORTED_TABLES:
        measure = partial(measure_sorted_accuracy, load_table(name, data_directory))
        records += [results.get_or_compute(partial(measure, seed), table=name, seed=seed) for seed in SEEDS]
    print(pd.DataFrame(records).drop(columns="seed").groupby("table").agg(["mean", "sem"]).round(4))


def run_in_memory_cases(results: ResultCache) -> None:
    cases: dict[str, Callable[[], dict[str, float]]] = {
        f"{row_count:,} rows": partial(measure_time_and_memory, row_count) for row_count in (10**5, 10**6, 10**7)
    }
    cases["exact CORE, 784 columns"] = partial(
        measure_time_and_memory, 625, "784", COREConfig(**NETWORK, columns_per_row=None)
    )
    cases["classifier, 28 columns"] = partial(measure_estimator_fit, has_text=False)
    cases["classifier, text"] = partial(measure_estimator_fit, has_text=True)
    records = [results.get_or_compute(partial(run_in_new_process, case), case=name) for name, case in cases.items()]
    print(*records, sep="\n")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--streaming", action="store_true", help="needs 4 GB of temporary files and 16 GB of memory")
    arguments = parser.parse_args()
    results = ResultCache(arguments.out / "scale.jsonl")
    if arguments.streaming:
        run_streaming_cases(results, arguments.data)
    else:
        run_in_memory_cases(results)


if __name__ == "__main__":
    main()
