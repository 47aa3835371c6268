"""The stored state of a `TabularModel`. Its keys are the file format, so a change needs a migration."""

import copy

from omegaconf import OmegaConf
from pytorch_tabular import TabularModel

from pt_core_plugin.config_utils import to_builtin_types
from pt_core_plugin.integration.configuration import get_config_class
from pt_core_plugin.integration.datamodule import Datamodule
from pt_core_plugin.integration.finetuning import PretrainedState
from pt_core_plugin.methods.configs import MODULE_SRC
from pt_core_plugin.state import Converter, State, build_instance
from pt_core_plugin.training.dataset import Dataset, DistillationTargets

# The attributes that pytorch-tabular and this package set on a `TabularModel`. Any other attribute is the user's.
_LIBRARY_ATTRIBUTES = {
    *("config", "inferred_config", "_is_config_updated_with_data", "verbose", "_is_fitted"),
    *("exp_manager", "track_experiment", "run_name", "uid", "logger", "trainer", "callbacks"),
    *("model", "model_callable", "custom_model", "model_state_dict_path"),
    *("datamodule", "finetuning", "column_arguments"),
}


def get_model_state(model: TabularModel, *, inference_only: bool = False) -> State:
    """Returns the state of `model`. With `inference_only`, it holds no training, validation or unlabeled rows."""
    state = {
        "config": to_builtin_types(model.config),
        "model_callable": model.model_callable if model.custom_model else None,
        "column_arguments": dict(model.column_arguments),
    }
    if not model.has_model:
        return state
    datamodule, pretrained = model.datamodule, model.finetuning
    return state | {
        "preprocessor": datamodule.preprocessor,
        "classes": datamodule.classes,
        "extrapolators": datamodule.extrapolators,
        "target_transform": datamodule.target_transform_template,
        "fitted_target_transforms": datamodule.target_transforms,
        "custom_arguments": model.model.custom,
        "weights": dict(model.model.state_dict()),
        "pretrained_weights": pretrained
        and {"encoder": dict(pretrained.encoder), "samplers": dict(pretrained.samplers)},
        "history": model.model.history,
        "is_fitted": model.is_fitted,
        "training_data": None if inference_only or datamodule.table is None else _get_training_data(model),
    }


def _get_training_data(model: TabularModel) -> State:
    datamodule, distillation = model.datamodule, getattr(model.model.objective, "distillation_targets", None)
    train, validation = datamodule.train_dataset, datamodule.held_out_dataset
    return {
        "seed": datamodule.seed,
        "train_sampler": datamodule.train_sampler,
        "train_positions": datamodule.train_positions,
        "table": datamodule.table,
        "train_row_count": len(train),
        "unlabeled_row_count": len(datamodule.unlabeled or ()),
        "train": {"target": train.target, "fold": train.fold, "weight": train.weight, "group": train.group},
        "validation": validation
        and {
            "rows": validation.rows,
            "target": validation.target,
            "weight": validation.weight,
            "trend": validation.trend,
        },
        "distillation_targets": distillation and {"rows": distillation.rows, "outputs": distillation.outputs},
    }


def get_constructor_arguments(state: State) -> State:
    """Returns the arguments with which `TabularModel` builds an untrained model for `state`."""
    config = OmegaConf.create(state["config"])
    if get_config_class(config) is None:
        raise ImportError(f"This model needs {config._config_name}. Import or define that class first.")
    if config._module_src != MODULE_SRC:  # pytorch-tabular calls whatever this field names.
        raise ValueError(f"The saved config has _module_src={config._module_src!r}, expected {MODULE_SRC!r}.")
    return {"config": config, "model_callable": state["model_callable"], "verbose": False}


def set_model_state(model: TabularModel, state: State, *, strict: bool = True) -> None:
    """Restores the data module and the network of a newly constructed model. `strict` is as in `load_state_dict`."""
    model.column_arguments = state["column_arguments"]
    if "weights" not in state:
        return
    preprocessor, custom_arguments = state["preprocessor"], state["custom_arguments"]
    arguments = {"target_transform": state["target_transform"], "seed": model.config.seed}
    datamodule = model.datamodule = Datamodule(None, copy.deepcopy(model.config), preprocessor, **arguments)
    datamodule.classes, datamodule.extrapolators = state["classes"], state["extrapolators"]
    datamodule.target_transforms = state["fitted_target_transforms"]
    if state["pretrained_weights"]:
        model.finetuning = PretrainedState(preprocessor, **state["pretrained_weights"], custom=custom_arguments)
    model.model = model.prepare_model(datamodule, **custom_arguments).eval()
    model.model.load_state_dict(state["weights"], strict=strict)
    model.model.history, model._is_fitted = state["history"], state["is_fitted"]
    if state["training_data"]:
        _set_training_data(model, state["training_data"])


def _set_training_data(model: TabularModel, state: State) -> None:
    datamodule, table = model.datamodule, state["table"]
    datamodule.seed = state["seed"]
    datamodule.train_sampler, datamodule.train_positions = state["train_sampler"], state["train_positions"]
    train = Dataset(table[: state["train_row_count"]], **state["train"])
    validation = state["validation"] and Dataset(**state["validation"])
    datamodule.set_data(table, train, validation, state["unlabeled_row_count"])
    model.model.corruption_source.data_cache = datamodule.data_cache
    if state["distillation_targets"]:
        model.model.objective.distillation_targets = DistillationTargets(**state["distillation_targets"])


def _get_instance_state(model: TabularModel) -> State:
    """Unlike a model directory, an estimator file or a pickle also stores the user's subclass and attributes."""
    return {
        "model": get_model_state(model),
        "subclass": None if model.user_class is TabularModel else model.user_class,
        "attributes": {name: value for name, value in vars(model).items() if name not in _LIBRARY_ATTRIBUTES}
        | {"verbose": model.verbose},
    }


def _build_instance(state: State) -> TabularModel:
    # The overrides of a subclass may read the attributes.
    model = build_instance(state["subclass"] or TabularModel, state["attributes"])
    TabularModel.__init__(model, **get_constructor_arguments(state["model"]))
    set_model_state(model, state["model"])
    vars(model).update(state["attributes"])
    return model


MODEL_CONVERTER = Converter("tabular_model", _get_instance_state, _build_instance)
