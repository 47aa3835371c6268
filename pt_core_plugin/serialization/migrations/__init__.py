"""Reads the formats of earlier releases. No other package knows their names, keys or layouts."""

from pt_core_plugin.serialization.migrations.pickles import load_pickle
from pt_core_plugin.serialization.migrations.tabular_model import migrate_model_state
from pt_core_plugin.serialization.migrations.weights import migrate_sampler_weights, migrate_weights

__all__ = ["load_pickle", "migrate_model_state", "migrate_sampler_weights", "migrate_weights"]
