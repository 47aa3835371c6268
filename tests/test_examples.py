import importlib
import json
import sys
from functools import partial
from pathlib import Path

import pytest

import pt_core_plugin

ROOT = Path(__file__).parent.parent
SCRIPTS = [
    ".".join(path.relative_to(ROOT / "examples").with_suffix("").parts)
    for path in sorted(ROOT.glob("examples/**/*.py"))
    if '"__main__"' in path.read_text()
]


@pytest.fixture(autouse=True)
def _make_examples_importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr("examples.common.silence_logs", lambda: None)


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        importlib.import_module(f"examples.{name}").main()
        return capsys.readouterr().out

    return run


def reduce_effort(monkeypatch, module, *estimator_names):
    for name in estimator_names:
        monkeypatch.setattr(f"examples.{module}.{name}", partial(getattr(pt_core_plugin, name), effort=0.02))


def read_errors():
    records = map(json.loads, Path("results/few_labels.jsonl").read_text().splitlines())
    return {record["key"]["method"]: record["result"]["error"] for record in records}


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_example_prints_its_usage(name, run_example, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_example(name, "--help")
    assert "usage:" in capsys.readouterr().out


def test_quickstart_reports_accuracies_above_chance(run_example, monkeypatch):
    reduce_effort(monkeypatch, "quickstart", "SelfSupervisedEncoder", "SemiSupervisedClassifier")
    monkeypatch.setattr("examples.quickstart.MAX_EPOCHS", 3)
    lines = run_example("quickstart").split("Test accuracy with 50 labels\n")[1].splitlines()
    assert len(lines) == 5
    assert all(float(line.split()[-1]) > 0.25 for line in lines), lines


def test_churn_exports_a_model_with_about_the_target_recall(run_example, monkeypatch):
    reduce_effort(monkeypatch, "churn", "SemiSupervisedClassifier")
    _, recall, _, precision = run_example("churn").splitlines()[-1].replace(",", "").split()
    assert float(recall) == pytest.approx(0.7, abs=0.2)
    assert float(precision) > 0.4  # 27% of the customers churn.
    assert Path("results/churn.onnx").exists()


def test_bird_strikes_saves_a_model_of_a_raw_table(run_example, monkeypatch):
    reduce_effort(monkeypatch, "bird_strikes", "SemiSupervisedClassifier")
    output = run_example("bird_strikes", "--rows", "600")
    assert ["remarks", "text"] in [line.split() for line in output.splitlines()]
    assert float(output.split()[-1]) > 0.8


def test_few_labels_records_each_method_and_reuses_finished_runs(run_example, monkeypatch):
    reduce_effort(monkeypatch, "benchmarks.protocol", "SemiSupervisedClassifier")
    methods = ["linear", "quick blend", "ours"]
    arguments = ["--tables", "hpc_jobs", "--seeds", "0", "--methods", *methods]
    assert "error over that of linear" in run_example("benchmarks.few_labels", *arguments)
    errors = read_errors()
    assert list(errors) == methods
    assert max(errors.values()) < 0.4  # Predicting the majority class has an error of 0.49.
    monkeypatch.delattr("examples.benchmarks.few_labels.evaluate_method")
    assert "error over that of linear" in run_example("benchmarks.few_labels", *arguments)


def test_raw_study_passes_unconverted_columns_to_skrub(run_example):
    from examples.benchmarks.splits import make_split

    run_example("benchmarks.few_labels", "raw", "--tables", "artworks", "--seeds", "0", "--methods", "skrub")
    data = make_split("artworks", 0, None)
    assert data.X.select_dtypes(["category", "number"]).empty
    assert read_errors()["skrub"] == pytest.approx(5.09, rel=0.02)  # A constant prediction has 5.59.
