"""The batched and fused training paths give the outputs and gradients of the plain networks."""

import copy

import pytest
import torch
from helpers import make_mlp_config

from pt_core_plugin.config_utils import to_builtin_types
from pt_core_plugin.data.table import UNKNOWN, EncodedTable, Schema
from pt_core_plugin.methods.consistency import ConsistencyConfig
from pt_core_plugin.nn.encoder import EncoderSpec
from pt_core_plugin.nn.fold_ensemble import FoldEnsemble
from pt_core_plugin.samplers.corruption_source import CorruptionSource

MEMBER_COUNT, BATCH_SIZE = 3, 20


def make_network_and_rows(schema):
    torch.manual_seed(0)
    settings = to_builtin_types(make_mlp_config(batch_norm_continuous_input=False))
    network = FoldEnsemble(EncoderSpec(settings, schema, 4, has_feature_gates=True), 2, [2], MEMBER_COUNT)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    row_count = MEMBER_COUNT * BATCH_SIZE
    categories = [torch.randint(UNKNOWN, cardinality, (row_count, 1)) for cardinality in schema.cardinalities]
    return network, EncodedTable(torch.cat([torch.randn(row_count, schema.continuous), *categories], dim=1), schema)


@pytest.mark.parametrize("schema", [Schema(3), Schema(2, (4,)), Schema(2, (3, 1, 70, 2)), Schema(0, (2, 5, 3))])
def test_a_training_batch_matches_the_members_in_evaluation_mode(schema):
    network, rows = make_network_and_rows(schema)
    assert not network.has_train_mode_layers
    actual = network.train().predict_training_batch(rows)
    pairs = zip(network.eval().members, rows.split(BATCH_SIZE), strict=True)
    expected = torch.cat([member(batch) for member, batch in pairs])
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(each.square().sum(), list(network.parameters())) for each in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_the_weight_average_has_one_member_with_the_mean_parameters():
    network, _ = make_network_and_rows(Schema(2, (4,)))
    (average,) = network.average_weights().members
    assert len(network.members) == MEMBER_COUNT
    for name, parameter in average.named_parameters():
        torch.testing.assert_close(parameter, sum(each.get_parameter(name) for each in network.members) / MEMBER_COUNT)


def test_self_training_treats_each_member_as_if_it_were_alone():
    network, rows = make_network_and_rows(Schema(2, (4,)))
    for member in network.members:
        member.logit_adjustment.normal_()
        member.class_priors.copy_(torch.randn(2).softmax(0))
    singles = [copy.deepcopy(network) for _ in network.members]
    for index, single in enumerate(singles):
        single.members = single.members[index : index + 1]
    config, source = ConsistencyConfig("pseudo_label"), CorruptionSource(rows.schema, [], 0)
    actual, *expected = (
        config.compute_loss(each, rows, source, torch.Generator().manual_seed(0)) for each in (network, *singles)
    )
    torch.testing.assert_close(actual, torch.stack(expected).mean())
    for member, single in zip(network.members, singles, strict=True):
        torch.testing.assert_close(member.logit_adjustment, single.members[0].logit_adjustment)
