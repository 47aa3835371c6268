import numpy as np

from pt_core_plugin.data.folds import assign_folds
from pt_core_plugin.data.targets import Task


def test_grouped_regression_folds_depend_on_the_seed_and_keep_groups_whole():
    groups = np.arange(50).repeat(2)
    first, second = (assign_folds(groups.astype(float), Task.REGRESSION, 5, seed, groups) for seed in (0, 1))
    assert not np.array_equal(first, second)
    assert np.array_equal(first[::2], first[1::2]) and np.bincount(first).tolist() == [20] * 5
