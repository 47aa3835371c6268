"""Plots of knockoff diagnostics, importances and pretraining reports. They require the `plot` extra."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_BARS = 30
_MAX_GROUPS = 10
_INTERVAL_Z_SCORE = 1.96
_SUMMARY_COLUMNS = {"importance", "standard_error", "group", "selected"}


def _create_panels(panel_count: int, height: float) -> tuple["Figure", Any]:
    from matplotlib import pyplot

    return pyplot.subplots(1, panel_count, figsize=(4.4 * panel_count, height), layout="constrained")


def _format_labels(names: Iterable[object]) -> list[str]:
    """Truncates long names and escapes dollar signs, which matplotlib would parse as math delimiters."""
    return [(text if len(text) <= 32 else text[:31] + "…").replace("$", r"\$") for text in map(str, names)]


def _draw_bars(axes: "Axes", values: pd.Series, reference: float, title: str, **properties: object) -> None:
    axes.barh(range(len(values)), values - reference, left=reference, tick_label=_format_labels(values.index))
    axes.axvline(reference, color="black", linewidth=1)
    axes.tick_params(axis="y", labelsize=8)
    axes.set(title=title, ylim=(len(values) - 0.4, -0.6), **properties)


def plot_knockoffs(diagnosis: pd.DataFrame) -> "Figure":
    """Plots the 30 columns with the highest detection AUC, and the whole table.

    Args:
        diagnosis: The result of `Knockoffs.diagnose`.

    Returns:
        A figure with one bar chart of `auc` and one of `closeness`.
    """
    plotted_rows = pd.concat([diagnosis.iloc[:-1].nlargest(_MAX_BARS, "auc"), diagnosis.iloc[-1:]])
    figure, (auc_axes, closeness_axes) = _create_panels(2, 1.5 + 0.18 * len(plotted_rows))
    _draw_bars(auc_axes, plotted_rows["auc"], 0.5, "Detection AUC (0.5 is best)", xlim=(0.45, 1))
    _draw_bars(closeness_axes, plotted_rows["closeness"], 0, "Closeness (1 is a copy)", xlim=(-0.1, 1), yticks=[])
    return figure


def plot_importance(importances: pd.DataFrame) -> "Figure":
    """Plots the 30 most important columns.

    Args:
        importances: A `KnockoffSelector`'s `summary_`, or the Shapley values that `explain` returns, of shape
            (row_count, column_count).

    Returns:
        A figure with one bar chart. For a summary, it has 95% confidence intervals, and selected columns come first
        and are colored. For Shapley values, it has each column's mean absolute value.
    """
    if not isinstance(importances, pd.DataFrame):
        raise TypeError(
            f"importances must be a DataFrame: a selector's summary_ or the result of explain, "
            f"got {type(importances).__name__}."
        )
    if importances.empty:
        raise ValueError(f"importances is empty: it has shape {importances.shape}.")
    # Shapley values are never boolean, whatever the names of their columns.
    is_summary = set(importances) >= _SUMMARY_COLUMNS and importances["selected"].dtype == bool
    bar_count = len(importances) if is_summary else importances.shape[1]
    figure, axes = _create_panels(1, 1.5 + 0.18 * min(bar_count, _MAX_BARS))
    figure.set_figwidth(6.4)
    (_draw_selection if is_summary else _draw_shapley_values)(axes, importances)
    if bar_count > _MAX_BARS:
        axes.set_ylabel(f"{_MAX_BARS} of {bar_count} columns")
    return figure


def _draw_selection(axes: "Axes", summary: pd.DataFrame) -> None:
    is_grouped = summary["group"].duplicated(keep=False)
    suffixes = summary["group"].map(" (group {})".format).where(is_grouped, "")
    summary = summary.assign(suffix=suffixes)
    rows = summary.sort_values(["selected", "importance", "group"], ascending=False).head(_MAX_BARS)
    title = f"{summary['selected'].sum()} of {len(summary)} columns selected (in color)"
    _draw_bars(axes, rows["importance"], 0, title, xlabel="increase in loss without the column or its group")
    axes.set_yticklabels(_format_labels(rows.index) + rows["suffix"].to_numpy())
    for bar, is_selected in zip(axes.patches, rows["selected"], strict=True):
        bar.set_facecolor("C0" if is_selected else "lightgray")
    half_widths = _INTERVAL_Z_SCORE * rows["standard_error"]
    axes.errorbar(rows["importance"], range(len(rows)), xerr=half_widths, fmt="none", color="black", linewidth=1)


def _draw_shapley_values(axes: "Axes", values: pd.DataFrame) -> None:
    if non_numeric := [name for name, dtype in values.dtypes.items() if dtype.kind not in "iuf"]:
        raise ValueError(f"importances must be a summary_ or Shapley values, but {non_numeric} are not numeric.")
    _draw_bars(axes, values.abs().mean().nlargest(_MAX_BARS), 0, "Mean absolute Shapley value")


def plot_pretraining(
    history: pd.DataFrame,
    baseline_losses: pd.Series,
    columns: pd.Series,
    points: np.ndarray,
    color_values: pd.Series | None,
) -> "Figure":
    """Draws the loss curves, column errors and projected embeddings of a `PretrainingReport`."""
    figure, (loss_axes, column_axes, embedding_axes) = _create_panels(3, 4.6)
    for index, (term, baseline) in enumerate(baseline_losses.items()):
        for stage, style in (("train", ":"), ("valid", ".-")):
            if (name := f"{stage}_{term}_loss") in history:
                curve = history.set_index("epoch")[name].dropna() / baseline
                loss_axes.plot(curve, style, color=f"C{index}", label=f"{term}, {stage}")
    loss_axes.axhline(1, color="black", linewidth=1, label="baseline")
    loss_axes.set(title="Loss relative to the baseline", xlabel="epoch", ylim=(0, min(loss_axes.get_ylim()[1], 2)))
    loss_axes.locator_params(axis="x", integer=True)
    loss_axes.legend(fontsize=8)

    columns = columns.dropna().sort_values()
    title = "Reconstruction error relative to a constant"
    if len(columns) > _MAX_BARS:
        title += f"\n{_MAX_BARS} of {len(columns)} columns, evenly spaced by rank"
        columns = columns.iloc[np.linspace(0, len(columns) - 1, _MAX_BARS, dtype=int)]
    _draw_bars(column_axes, columns, 0, title)
    column_axes.axvline(1, color="black", linewidth=1)
    column_axes.set_xlim(0, min(column_axes.get_xlim()[1], 2))

    scatter = partial(embedding_axes.scatter, s=7, alpha=0.7, linewidths=0)
    if color_values is None:
        scatter(*points.T)
    elif color_values.dtype.kind in "iuf" and color_values.nunique() > _MAX_GROUPS:
        markers = scatter(*points.T, c=color_values.to_numpy(float, na_value=np.nan))
        figure.colorbar(markers, label=_format_labels([color_values.name])[0])
    else:
        groups = sorted(color_values.value_counts().index[:_MAX_GROUPS], key=str)
        scatter(*points[~color_values.isin(groups).to_numpy(bool)].T, color="lightgray")
        handles = [scatter(*points[color_values.isin([group]).to_numpy(bool)].T) for group in groups]
        embedding_axes.legend(
            handles,
            _format_labels(groups),
            title=_format_labels([color_values.name])[0],
            fontsize=8,
            markerscale=2,
            loc="upper left",
            bbox_to_anchor=(1, 1),
        )
    embedding_axes.set(title="Embeddings", xlabel="first principal component", ylabel="second")
    return figure
