"""CORE, VIME and knockoffs for pytorch-tabular. Importing this package registers them there."""

from pt_core_plugin.data.sources import read_batches
from pt_core_plugin.diagnostics.plots import plot_importance, plot_knockoffs
from pt_core_plugin.diagnostics.report import pretraining_report
from pt_core_plugin.estimators.classifier import SemiSupervisedClassifier
from pt_core_plugin.estimators.encoder import SelfSupervisedEncoder
from pt_core_plugin.estimators.regressor import SemiSupervisedRegressor
from pt_core_plugin.estimators.selector import KnockoffSelector
from pt_core_plugin.integration import patches
from pt_core_plugin.integration.model_state import MODEL_CONVERTER
from pt_core_plugin.integration.saving import raise_import_error as raise_import_error
from pt_core_plugin.integration.tabular_model import PluginTabularModel
from pt_core_plugin.knockoffs import Knockoffs
from pt_core_plugin.methods.binning import BinningConfig
from pt_core_plugin.methods.configs import KnockoffConfig
from pt_core_plugin.methods.consistency import ConsistencyConfig
from pt_core_plugin.methods.context_encoder import ContextEncoderConfig
from pt_core_plugin.methods.core import COREConfig
from pt_core_plugin.methods.gaussian_dae import GaussianDAEConfig
from pt_core_plugin.methods.pretext import PretextConfig
from pt_core_plugin.methods.scarf import SCARFConfig
from pt_core_plugin.methods.semi_supervised import SemiSupervisedConfig
from pt_core_plugin.methods.subtab import SubTabConfig
from pt_core_plugin.methods.switchtab import SwitchTabConfig
from pt_core_plugin.methods.vime import VIMEConfig
from pt_core_plugin.serialization.converters import BASE_CLASS_CONVERTERS
from pt_core_plugin.serialization.estimator_files import load_estimator
from pt_core_plugin.serialization.estimator_files import restore_pickle as restore_pickle
from pt_core_plugin.tuning import tune_pretraining

__version__ = "0.3.0.dev0"

__all__ = [
    "BinningConfig",
    "COREConfig",
    "ConsistencyConfig",
    "ContextEncoderConfig",
    "GaussianDAEConfig",
    "KnockoffConfig",
    "KnockoffSelector",
    "Knockoffs",
    "PretextConfig",
    "SCARFConfig",
    "SelfSupervisedEncoder",
    "SemiSupervisedClassifier",
    "SemiSupervisedConfig",
    "SemiSupervisedRegressor",
    "SubTabConfig",
    "SwitchTabConfig",
    "VIMEConfig",
    "load_estimator",
    "plot_importance",
    "plot_knockoffs",
    "pretraining_report",
    "read_batches",
    "tune_pretraining",
]

BASE_CLASS_CONVERTERS[PluginTabularModel] = MODEL_CONVERTER
patches.install_patches()
