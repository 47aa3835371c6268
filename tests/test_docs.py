import re
from dataclasses import fields
from pathlib import Path

import pytest
from helpers import PRETEXTS

import pt_core_plugin
from pt_core_plugin import ConsistencyConfig, KnockoffConfig, SemiSupervisedConfig
from pt_core_plugin.ensemble.registry import LEARNERS

ROOT = Path(__file__).parent.parent
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_examples_run(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert code
    expected_learners = dict(LEARNERS)
    exec(compile(code, str(page), "exec"), {"__name__": "__main__"})
    assert expected_learners == LEARNERS  # A learner that stayed registered would affect later tests.


@pytest.mark.parametrize("config", [*PRETEXTS, SemiSupervisedConfig, ConsistencyConfig, KnockoffConfig])
def test_every_field_is_documented(config):
    page = (ROOT / "docs/configs.md").read_text()
    assert not [field.name for field in fields(config) if field.name[0] != "_" and f"`{field.name}`" not in page]


def test_api_reference_lists_every_public_name():
    lines = (ROOT / "docs/api.md").read_text().splitlines()
    assert not [name for name in pt_core_plugin.__all__ if f"::: pt_core_plugin.{name}" not in lines]
