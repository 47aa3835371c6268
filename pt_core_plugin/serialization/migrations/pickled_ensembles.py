"""Migrates the ensemble of a predictor that was pickled in format 2."""

import numpy as np

from pt_core_plugin.ensemble.stacking import StackedEnsemble
from pt_core_plugin.nn.encoder import Encoder
from pt_core_plugin.serialization.migrations.legacy_objects import LegacyObject, build_stored_object


def migrate_committee(committee: LegacyObject, encoder: Encoder) -> StackedEnsemble:
    """Converts a `Committee`. `encoder` is the migrated pretrained encoder."""
    views, blend = committee.views, committee.blend
    transformer = build_stored_object(
        "feature_set_transformer",
        pca_projection=views.to_compact,
        whitening_projection=views.to_whitened,
        residual_projection=views.to_residuals,
        encoder=None if views.encoder is None else encoder,
        embedding_projection=views.to_codes,
        excluded_indices=[],
    )
    return build_stored_object(
        "stacked_ensemble",
        transformer=transformer,
        learners={name: _migrate_learner(learner) for name, learner in committee.learners.items()},
        combiner=build_stored_object(
            "linear_combiner", weights=blend.weights, coefficients=blend.factors, bias=blend.bias
        ),
    )


def _migrate_learner(learner: LegacyObject) -> object:
    match type(learner).__name__:
        case "FocusedKernel":
            return build_stored_object(
                "ard_kernel_learner",
                inducing_points=learner.anchors,
                feature_scales=learner.scales,
                length_scale=learner.length,
                model=_migrate_ridge(learner.ridge),
            )
        case "KernelOnCodes":
            return build_stored_object(
                "embedding_kernel_learner",
                inducing_points=learner.anchors,
                length_scale=learner.length,
                model=_migrate_ridge(learner.ridge),
            )
        case "Graph":
            return build_stored_object(
                "label_spreading_learner",
                feature_set="embedding" if learner.view == "codes" else learner.view,
                nodes=learner.nodes,
                index=build_stored_object(  # One cell gives the exact search.
                    "inverted_index", centroids=learner.nodes[:1], candidates=[np.arange(len(learner.nodes))]
                ),
                node_probabilities=learner.shares,
            )
        case "Trees":
            return build_stored_object(
                "lightgbm_learner",
                booster=learner.booster,
                uses_residuals=learner.sees_residuals,
                is_binary=learner.is_binary,
                column_indices=learner.columns,
                seen_categories=learner.known_levels,
                target_encoding=build_stored_object("target_encoding", tables={}),
            )
        case "Additive":
            no_indices = np.zeros(0, int)
            return build_stored_object(
                "gam_learner", model=_migrate_ridge(learner.ridge), rare_columns=no_indices, rare_categories=no_indices
            )
        case "Extra":
            return build_stored_object(
                "sklearn_learner",
                estimator=learner.fitted,
                output_dim=learner.classes or 1,
                is_constant=len(learner.present) == 1,
                seen_classes=learner.present if learner.classes else None,
            )
        case "FineTuned":
            return build_stored_object("fine_tuning_learner", network=learner.model.model.objective.network)
        case "SelfTrained":
            return build_stored_object("self_training_learner", network=learner.model.model.objective.network)
    raise ValueError(f"The pickle holds a learner of the unknown type {type(learner).__name__}.")


def _migrate_ridge(ridge: LegacyObject) -> object:
    coefficients, intercept, *_ = ridge.constructor_arguments
    return build_stored_object("linear_model", coefficients=coefficients, intercept=intercept)
