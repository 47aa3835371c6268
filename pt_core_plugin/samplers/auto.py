"""Fitting a sampler by name, and the selection rule of `sampler="auto"`."""

from collections.abc import Iterable, Mapping

from torch import Generator

from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.samplers.base import SAMPLERS, Sampler
from pt_core_plugin.samplers.metrics import compute_squared_change, compute_swap_auc

_MIN_ROWS_FOR_SELECTION = 1000
_MAX_DDLK_COLUMNS = 32
_MAX_ROWS = 58_000
_MAX_ACCEPTED_SWAP_AUC = {"gaussian": 0.515, "ddlk": 0.54}  # Below these, a slower sampler would gain little.
_MIN_RELATIVE_RANK_CHANGE = 0.25  # relative to the first candidate's
_MIN_TEST_ROWS, _MAX_TEST_ROWS, _MAX_TEST_VALUES = 500, 8000, 250_000


def fit_sampler(
    name: str,
    rows: EncodedTable,
    generator: Generator,
    *,
    multi_column: bool,
    progress: bool = False,
    fitted: Mapping[str, Sampler] | None = None,
) -> Sampler:
    """Fits the sampler called `name`, or the one that `"auto"` selects.

    `"auto"` selects `gaussian` below 1,000 rows, and for replacing one column at a time, where a better sampler is not
    worth its fitting time. Otherwise it fits `gaussian`, `ddlk` and `conditional` in that order, until one passes the
    swap test on held-out rows. `ddlk` is a candidate up to 32 columns, if at least half of them are continuous.

    Args:
        name: A key of `SAMPLERS`, or `"auto"`.
        rows: The training rows.
        generator: The source of all randomness, on the device of `rows`.
        multi_column: Whether several columns of a row will be replaced at once.
        progress: Whether to show progress bars.
        fitted: Fitted samplers to reuse, by name.

    Returns:
        The fitted sampler.
    """

    def reuse_or_fit(name: str, rows: EncodedTable) -> Sampler:
        return (fitted or {}).get(name) or SAMPLERS[name](rows.schema).fit(rows, generator, progress=progress)

    column_count = rows.schema.columns
    if name != "auto":
        return reuse_or_fit(name, rows)
    if column_count > SAMPLERS["gaussian"].max_columns:
        return reuse_or_fit("conditional", rows)
    if len(rows) < _MIN_ROWS_FOR_SELECTION or not multi_column:
        return reuse_or_fit("gaussian", rows)

    rows = rows.subsample(_MAX_ROWS, generator)
    test_row_count = min(len(rows) // 4, _MAX_TEST_ROWS, max(_MIN_TEST_ROWS, _MAX_TEST_VALUES // column_count))
    is_ddlk_applicable = column_count <= min(_MAX_DDLK_COLUMNS, 2 * rows.schema.continuous)
    names = ["gaussian", "ddlk", "conditional"] if is_ddlk_applicable else ["gaussian", "conditional"]
    candidates = (reuse_or_fit(name, rows[test_row_count:]) for name in names)
    return _select_by_swap_test(candidates, rows[:test_row_count], generator)


def _select_by_swap_test(candidates: Iterable[Sampler], rows: EncodedTable, generator: Generator) -> Sampler:
    """Returns the candidate with the lowest swap AUC, and evaluates none after the first that passes the test.

    A copy of the rows would pass the test, so `ddlk` must also change their ranks enough.
    """
    rank_changes, swap_aucs = [], {}
    for sampler in candidates:
        knockoffs = sampler.sample(rows, generator)
        ranks = (
            table.like(sampler.marginals.find_quantile_index(table.values).t().float()) for table in (rows, knockoffs)
        )
        rank_changes.append(compute_squared_change(*ranks).mean())
        if sampler.name == "ddlk" and rank_changes[-1] < _MIN_RELATIVE_RANK_CHANGE * rank_changes[0]:
            continue
        swap_aucs[sampler] = compute_swap_auc(rows, knockoffs, generator)
        if swap_aucs[sampler] <= _MAX_ACCEPTED_SWAP_AUC.get(sampler.name, 0):
            break
    return min(swap_aucs, key=swap_aucs.__getitem__)
