import pandas as pd
import pytest
import torch
from helpers import PRETEXTS, make_frame, pretrain_model
from matplotlib.text import Text

from pt_core_plugin import COREConfig, SCARFConfig, plot_knockoffs, pretraining_report

TEST_FRAME = make_frame(300, 9)


@pytest.mark.parametrize("config", PRETEXTS)
def test_a_trained_model_has_lower_losses_than_the_baseline(config):
    report = pretraining_report(pretrain_model(config(), make_frame(800), max_epochs=6), TEST_FRAME, color_by="price")
    assert (report.losses["ratio"] < 1).all()
    assert report.columns.empty if config is SCARFConfig else report.columns["a"] < 0.5
    assert not report.collapsed and report.effective_rank > 2 and len(report.plot().axes) == 4


@pytest.mark.parametrize("config", [*(config() for config in PRETEXTS), COREConfig(columns_per_row=None)])
def test_the_baseline_losses_do_not_depend_on_the_weights(config):
    model = pretrain_model(config, max_epochs=1)
    before = pretraining_report(model, TEST_FRAME).losses
    with torch.no_grad():
        model.model.encoder.backbone.linear_layers[0].weight.mul_(2)
    after = pretraining_report(model, TEST_FRAME).losses
    assert after["trivial"].equals(before["trivial"]) and (after["model"] != before["model"]).all()


def test_collapsed_embeddings_are_detected():
    model = pretrain_model(COREConfig())
    with torch.no_grad():
        model.model.encoder.backbone.linear_layers[0].weight.zero_()
    report = pretraining_report(model, TEST_FRAME)
    assert report.collapsed and "have collapsed" in repr(report)
    assert report.losses["ratio"]["reconstruction"] >= 1 and report.losses["model"]["penalty"] == pytest.approx(
        0, abs=1e-9
    )


def test_plots_do_not_parse_names_as_math():
    name = r"$\nonsense$ <b>"
    frame = make_frame().rename(columns={"a": name}).replace({"y": {"yes": f"_{name}"}})
    report = pretraining_report(pretrain_model(frame=frame, data={"continuous_cols": [name]}), frame, color_by="y")
    diagnosis = pd.DataFrame({"auc": [0.6, 0.5], "closeness": [0.1, 0.1]}, [name, "(whole table)"])
    for figure, expected_count in ((report.plot(), 2), (plot_knockoffs(diagnosis), 1)):
        figure.savefig("plot.png")
        assert (
            len({text.get_text() for text in figure.findobj(Text) if "nonsense" in text.get_text()}) == expected_count
        )
