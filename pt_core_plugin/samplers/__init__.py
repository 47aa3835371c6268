"""Samplers of knockoffs and replacement values, with one interface. They are independent of pytorch-tabular."""

from pt_core_plugin.samplers.auto import fit_sampler
from pt_core_plugin.samplers.base import SAMPLERS, Sampler
from pt_core_plugin.samplers.conditional import ConditionalSampler
from pt_core_plugin.samplers.ddlk import DDLKSampler
from pt_core_plugin.samplers.gaussian import GaussianSampler

__all__ = ["SAMPLERS", "ConditionalSampler", "DDLKSampler", "GaussianSampler", "Sampler", "fit_sampler"]
