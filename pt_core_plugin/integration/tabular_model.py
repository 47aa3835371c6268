"""The subclass of `TabularModel` that is used for the plugin's configs."""

from collections.abc import Mapping
from functools import cache
from types import MappingProxyType

from pytorch_tabular import TabularModel

from pt_core_plugin.integration import (
    cleaning,
    configuration,
    cross_validation,
    explaining,
    export,
    finetuning,
    fitting,
    inference,
    saving,
    trainer,
)
from pt_core_plugin.integration.finetuning import PretrainedState


class PluginTabularModel(TabularModel):
    """Each override is a module-level function, whose docstring names the pytorch-tabular fault that it corrects."""

    __init__ = configuration.initialize_model
    _read_parse_config = configuration.read_config

    prepare_dataloader = fitting.prepare_dataloader
    prepare_model = fitting.prepare_model
    _prepare_for_training = trainer.prepare_for_training
    pretrain = fitting.pretrain
    fit = fitting.fit
    load_best_model = fitting.load_best_model
    create_finetune_model = finetuning.create_finetune_model
    finetune = finetuning.finetune

    predict = inference.predict
    _format_predicitons = inference.format_predictions
    evaluate = inference.evaluate

    cross_validate = cross_validation.cross_validate
    bagging_predict = cross_validation.bagging_predict
    _combine_predictions = cross_validation.combine_predictions
    find_learning_rate = cross_validation.find_learning_rate
    explain = explaining.explain
    _prepare_input_for_captum = explaining.prepare_captum_input
    _handle_categorical_embeddings_attributions = explaining.sum_attributions_by_column
    feature_importance = explaining.compute_feature_importance

    save_model = cleaning.save_model
    save_weights = saving.save_weights
    save_model_for_inference = export.save_model_for_inference
    train = fitting.train

    # Methods that pytorch-tabular does not have.
    embed = inference.embed
    predict_logits = inference.predict_logits
    predict_out_of_fold = inference.predict_out_of_fold
    knockoff_augmentation = inference.make_knockoff_augmentation
    inference_only_copy = cleaning.inference_only_copy
    impute_missing = cleaning.impute_missing
    score_cells = cleaning.score_cells
    score_samples = cleaning.score_samples

    finetuning: PretrainedState | None = None
    # The `groups` and `sample_weight` arguments that name a column. They also apply to the frames of later calls.
    column_arguments: Mapping[str, str] = MappingProxyType({})
    user_class: type = TabularModel

    __reduce__ = saving.reduce_model
    __copy__ = saving.copy_model
    __deepcopy__ = saving.deep_copy_model


@cache
def make_plugin_subclass(cls: type) -> type:
    """Returns a subclass of `cls` with the plugin's overrides. The overrides of a user's subclass take precedence."""
    if cls is TabularModel:
        return PluginTabularModel
    return type(cls.__name__, (cls, PluginTabularModel), {"user_class": cls, "__module__": cls.__module__})
