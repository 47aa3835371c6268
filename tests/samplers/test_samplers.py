"""The interface of every registered sampler, and the mathematical properties of each."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import are_state_dicts_equal, copy_state_dict, make_frame, make_mixed_rows

from pt_core_plugin import Knockoffs
from pt_core_plugin.corruption import sample_columns, sample_mask
from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.samplers import SAMPLERS, fit_sampler
from pt_core_plugin.samplers.ddlk import ENTROPY_WEIGHT
from pt_core_plugin.samplers.gaussian import solve_maximum_entropy_s
from pt_core_plugin.samplers.marginals import QUANTILE_COUNT, EmpiricalMarginals, search_quantiles
from pt_core_plugin.samplers.metrics import compute_squared_change, compute_swap_auc
from pt_core_plugin.samplers.mixtures import AutoregressiveMixture

parametrize_samplers = pytest.mark.parametrize("name", SAMPLERS)


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def make_correlated_rows(count, columns=5):
    covariance = 0.6 ** (torch.arange(columns)[:, None] - torch.arange(columns)).abs()
    return EncodedTable(
        torch.randn(count, columns, generator=make_generator(1)) @ torch.linalg.cholesky(covariance).t(),
        Schema(columns),
    )


@parametrize_samplers
def test_sampler_is_reproducible_and_draws_training_values(name):
    rows, global_state = make_mixed_rows(200), torch.get_rng_state()
    sampler = SAMPLERS[name](rows.schema).fit(rows, make_generator())
    assert are_state_dicts_equal(
        copy_state_dict(sampler), copy_state_dict(SAMPLERS[name](rows.schema).fit(rows, make_generator()))
    )
    restored = SAMPLERS[name](rows.schema)
    restored.load_state_dict(sampler.state_dict())
    knockoffs = sampler.sample(rows, make_generator())
    assert not knockoffs.find_changed_values(restored.sample(rows, make_generator())).any()

    mask, columns = sample_mask(rows, 0.5, make_generator()), sample_columns(rows, 2, make_generator())
    swapped = sampler.swap(rows, mask, make_generator())
    assert (
        not swapped.find_changed_values(rows)[~mask].any()
        and swapped.find_changed_values(rows)[mask].float().mean() > 0.5
    )
    replaced = sampler.replace(rows, columns, make_generator())
    for j in range(4):
        for samples in (knockoffs.values[:, j], swapped.values[:, j], replaced[columns == j]):
            assert torch.isin(samples.nan_to_num(99), rows.values[:, j].nan_to_num(99)).all()
    assert torch.equal(global_state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["auto", *SAMPLERS])
def test_knockoffs_preserve_index_and_dtypes_and_contain_only_training_values(name):
    frame = make_frame(120).assign(
        big=2**60 + np.arange(120) * 2**20 + 1,
        sparse=lambda f: f["count"] * (f["a"] > 0.5),
        day=pd.date_range("2024-01-01", periods=120, tz="UTC"),
        flag=lambda f: f["a"] > 0,
        constant=1.5,
        empty=np.nan,
        duplicate=lambda f: f["a"],
        collinear=lambda f: f["a"] + f["count"],
    )
    frame = frame.astype({"grade": "Int8", "colour": "category", "y": "string[pyarrow]", "price": "float32"}).set_axis(
        np.arange(120) % 5
    )
    knockoffs = Knockoffs(name, random_state=0).fit(frame)
    reordered = frame.iloc[:, ::-1]
    samples = knockoffs.sample(reordered)
    assert samples.index.equals(frame.index) and samples.dtypes.equals(reordered.dtypes)
    assert all(
        samples[column].isin(frame[column]).all() or samples[column].dropna().isin(frame[column]).all()
        for column in frame
    )
    assert samples["b"].isna().any() and samples["grade"].isna().any() and (samples["sparse"] == 0).mean() > 0.5
    assert samples.equals(Knockoffs(name, random_state=0).fit(frame).sample(reordered))
    assert not samples.equals(knockoffs.sample(reordered))


@parametrize_samplers
def test_more_columns_than_rows(name):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(6, 20)))
    samples = Knockoffs(name, random_state=0).fit(frame).sample(frame)
    assert samples.notna().all(axis=None) and (samples != frame).mean(axis=None) > 0.3


def test_too_many_columns_raise_an_error_that_names_an_alternative():
    with pytest.raises(ValueError, match=r"'ddlk' supports at most 128 columns.*784.*'conditional'"):
        Knockoffs("ddlk").fit(pd.DataFrame(np.zeros((5, 784))))


@pytest.mark.parametrize("name", ["gaussian", "ddlk"])
def test_gaussian_data_gets_exchangeable_knockoffs_that_differ_from_the_rows(name):
    rows = make_correlated_rows(9000)
    test = rows[3000:]
    knockoffs = SAMPLERS[name](rows.schema).fit(rows[:3000], make_generator()).sample(test, make_generator(2))
    joint = torch.cat([test.values, knockoffs.values], dim=1).t().corrcoef()
    off_diagonal = ~torch.eye(5, dtype=torch.bool)
    torch.testing.assert_close(joint[5:, 5:], joint[:5, :5], atol=0.08, rtol=0)
    torch.testing.assert_close(joint[:5, 5:][off_diagonal], joint[:5, :5][off_diagonal], atol=0.08, rtol=0)
    assert joint[:5, 5:].diag().max() < 0.75 and compute_swap_auc(test, knockoffs, make_generator()) < 0.55


def test_metrics_detect_shuffles_and_copies():
    rows = make_correlated_rows(2000)
    assert compute_swap_auc(rows, rows.like(rows.values.roll(1, 0)), make_generator()) > 0.7
    assert compute_squared_change(rows, rows).max() == 0


@pytest.mark.parametrize("repeats", [1, 9])
def test_search_matches_torch(repeats):
    table = torch.randint(300, (3, QUANTILE_COUNT), generator=make_generator()).sort().values.float()
    keys = torch.arange(-1, 301, 0.5).repeat(3, repeats)
    assert torch.equal(search_quantiles(table, keys), torch.searchsorted(table, keys).clamp(max=QUANTILE_COUNT - 1))


@pytest.mark.parametrize(
    ("value", "first", "last"),
    [(np.nan, 0, 511), (1, 512, 1535), (3, 1536, 2047), (0, 512, 512), (2, 1536, 1536), (4, 2047, 2047)],
)
def test_ties_are_broken_uniformly_and_unseen_values_map_to_the_next_quantile(value, first, last):
    marginals = EmpiricalMarginals(1)
    marginals.fit(torch.tensor([[1], [np.nan], [3], [1]]))
    indices = marginals.sample_quantile_index(torch.full((20_000, 1), value), make_generator())
    assert indices.unique().tolist() == list(range(first, last + 1))


def test_maximum_entropy_s_is_stationary():
    covariance = make_correlated_rows(50).values.t().cov().double()
    s = solve_maximum_entropy_s(covariance)
    torch.testing.assert_close(1 / s, (2 * covariance - s.diag()).inverse().diag(), rtol=0.01, atol=0)


def test_conditional_recovers_known_conditionals():
    # The category sets the mean of x, and noise is independent.
    # So x | category is normal, and category | x is a softmax.
    means, rng = torch.tensor([-2.0, 0.0, 2.0]), make_generator()
    category = torch.randint(3, (20_000,), generator=rng)
    x, noise = means[category] + torch.randn(20_000, generator=rng), torch.randn(20_000, generator=rng)
    rows = EncodedTable(torch.stack([x, noise, category], dim=1), Schema(2, (3,)))
    sampler = fit_sampler("conditional", rows, rng, multi_column=False)
    assert fit_sampler("auto", rows, rng, multi_column=False).name == "gaussian"
    for value, category_index in [(-1.0, 0), (0.3, 1), (2.0, 2)]:
        probe = rows.like(torch.tensor([[value, 0.5, category_index]]).repeat(4000, 1))
        new_x, _, new_category = sampler.replace(probe, sample_columns(probe, None, rng), rng)
        assert new_x.mean() == pytest.approx(means[category_index].item(), abs=0.15) and new_x.std() == pytest.approx(
            1, abs=0.12
        )
        expected = (-((value - means) ** 2) / 2).softmax(0)
        torch.testing.assert_close(new_category.long().bincount(minlength=3) / 4000, expected, atol=0.06, rtol=0)


def test_auto_selects_by_the_swap_test():
    x = np.random.default_rng(0).uniform(-1, 1, 2500)
    curved = pd.DataFrame({"x": x, "square": x**2 + np.random.default_rng(1).normal(0, 0.1, 2500)})
    assert Knockoffs(random_state=0).fit(curved).sampler_.name in ("conditional", "ddlk")
    assert Knockoffs(random_state=0).fit(curved.head(200)).sampler_.name == "gaussian"


@pytest.mark.parametrize("order", [1, -1])
def test_the_swap_test_selects_the_better_sampler_in_any_order(order, monkeypatch):
    monkeypatch.setitem(SAMPLERS, "ddlk", SAMPLERS["ddlk"])  # Defining `CopyingSampler` replaces it.

    class ShufflingSampler(SAMPLERS["gaussian"]):
        def sample(self, rows, generator):
            return rows.like(rows.values.roll(1, 0))

    class CopyingSampler(SAMPLERS["gaussian"]):
        name = "ddlk"

        def sample(self, rows, generator):
            return rows

    gaussian_sampler = SAMPLERS["gaussian"]
    for name, cls in zip(
        ["conditional", "gaussian", "ddlk"],
        [*[gaussian_sampler, ShufflingSampler][::order], CopyingSampler],
        strict=True,
    ):
        monkeypatch.setitem(SAMPLERS, name, cls)
    weakly_correlated = EncodedTable(
        make_correlated_rows(4000).values + 0.5 * torch.randn(4000, 5, generator=make_generator(3)), Schema(5)
    )
    assert type(fit_sampler("auto", weakly_correlated, make_generator(), multi_column=True)) is gaussian_sampler


def make_random_mixture():
    mixture = AutoregressiveMixture(3, context_dim=3)
    for seed, parameter in enumerate(mixture.parameters()):
        parameter.data.normal_(std=0.15, generator=make_generator(seed))
    return mixture


def test_mixture_draws_follow_its_density():
    mixture, context = make_random_mixture(), torch.tensor([[0.5], [-1.0], [0.2]]).repeat(1, 200_000)
    samples, proposed = (
        mixture.sample(context, make_generator()),
        2 * torch.randn(context.shape, generator=make_generator(1)),
    )
    ratios = (
        mixture.compute_log_density(proposed, context) - torch.distributions.Normal(0, 2).log_prob(proposed).sum(0)
    ).exp()
    torch.testing.assert_close(samples.mean(1), (ratios * proposed).mean(1), atol=0.02, rtol=0)
    torch.testing.assert_close(
        samples @ samples.t() / 200_000, ratios * proposed @ proposed.t() / 200_000, atol=0.03, rtol=0
    )


def test_implicit_gradients_match_the_score_function_estimate():
    mixture, context = make_random_mixture(), torch.tensor([[0.5], [-1.0], [0.2]]).repeat(1, 200_000)
    values, _ = mixture.rsample(context, make_generator())
    parameters = [mixture.slope, mixture.biases[2]]
    function_values = values[2].sin() + values[0].cos() * values[1].tanh()
    pathwise = torch.autograd.grad(function_values.mean(), parameters)
    score = mixture.compute_log_density(values.detach(), context)
    expected = torch.autograd.grad((score * (function_values - function_values.mean()).detach()).mean(), parameters)
    torch.testing.assert_close(pathwise, expected, atol=0.012, rtol=0)


def test_max_gradient_clips_the_gradient_of_one_value():
    mixture = make_random_mixture()

    def compute_gradient(outlier, **bound):
        values, _ = mixture.rsample(torch.ones(3, 50), make_generator(), **bound)
        function_values = values[0, 1:].sum() + outlier * values[0, 0]
        return torch.autograd.grad(function_values, list(mixture.parameters()))

    torch.testing.assert_close(compute_gradient(1e6, max_gradient=4), compute_gradient(4))


def test_ddlk_objective_matches_the_formula():
    sampler = SAMPLERS["ddlk"](Schema(3))
    sampler.knockoffs = q = make_random_mixture()
    x, k = torch.randn(2, 3, 4, generator=make_generator())
    swapped = torch.tensor([[1.0], [0.0], [1.0]]).expand(3, 4)
    u, v = torch.stack([k[0], x[1], k[2]]), torch.stack([x[0], k[1], x[2]])
    expected = (
        (1 + ENTROPY_WEIGHT) * q.compute_log_density(k, x)
        - torch.distributions.Normal(0, 1).log_prob(u).sum(0)
        - q.compute_log_density(v, u)
    )
    torch.testing.assert_close(sampler.compute_objective(x, k, q.compute_log_density(k, x), swapped), expected.mean())


def test_diagnose_finds_copies_and_poor_replacements():
    random = np.random.default_rng(0)
    x, duplicated = random.uniform(-1, 1, 3000), random.normal(size=3000)
    frame = pd.DataFrame(
        {"x": x, "square": x**2, "twin": duplicated, "same": duplicated, "noise": random.normal(size=3000)}
    )
    report = Knockoffs("gaussian", random_state=0).fit(frame[:2000]).diagnose(frame[2000:])
    assert list(report.index) == [*frame, "(whole table)"]
    assert report["auc"]["square"] > 0.9 and report["auc"]["noise"] < 0.56 and report["auc"].iloc[-1] > 0.7
    assert report["closeness"]["twin"] > 0.95 and abs(report["closeness"]["noise"]) < 0.15


@pytest.mark.parametrize("width", [None, 40, 330])
def test_conditional_replacements_match_for_shared_and_per_row_column_indices(width):
    rows = make_mixed_rows(100) if width is None else make_correlated_rows(100, width)
    sampler, shared = (
        SAMPLERS["conditional"](rows.schema).fit(rows, make_generator()),
        sample_columns(rows, None, make_generator()),
    )
    first, second = (sampler.replace(rows, columns, make_generator()) for columns in (shared, shared.expand(-1, 100)))
    # Rounding can move a sample at a bin boundary.
    assert (first.nan_to_num(99) == second.nan_to_num(99)).float().mean() > 0.999


@parametrize_samplers
def test_a_loaded_sampler_replaces_every_column_like_the_fitted_one(name):
    rows = make_mixed_rows(100)
    fitted, loaded = SAMPLERS[name](rows.schema).fit(rows, make_generator()), SAMPLERS[name](rows.schema)
    loaded.load_state_dict(fitted.state_dict())
    columns = sample_columns(rows, None, make_generator())
    expected = fitted.replace(rows, columns, make_generator())
    torch.testing.assert_close(loaded.replace(rows, columns, make_generator()), expected, equal_nan=True)
    with torch.autocast("cpu"):
        assert torch.isin(loaded.replace(rows, columns, make_generator()).nan_to_num(), rows.values.nan_to_num()).all()


@parametrize_samplers
def test_samplers_work_where_torch_defaults_to_float64(name, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    frame = make_frame(100)[["a", "b", "colour"]]
    samples = Knockoffs(name, random_state=0).fit(frame).sample(frame)
    assert samples["a"].isin(frame["a"]).all() and samples["a"].corr(frame["a"]) > 0.5


@parametrize_samplers
def test_samplers_are_independent_of_the_global_random_state(name, monkeypatch):
    monkeypatch.delattr(torch.random, "fork_rng")  # Restoring the state afterwards would not be thread-safe.
    rows, states = make_mixed_rows(40), []
    for global_seed in (1, 2):
        expected_global_state = torch.manual_seed(global_seed).get_state()
        with torch.no_grad():
            states.append(copy_state_dict(SAMPLERS[name](rows.schema).fit(rows, make_generator())))
        assert torch.equal(torch.get_rng_state(), expected_global_state)
    assert are_state_dicts_equal(*states)
