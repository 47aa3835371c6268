import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "pt_core_plugin"
FILES = sorted(path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")
LAYERS = [
    {"estimators"},
    {"diagnostics", "knockoffs", "tuning"},
    {"integration"},
    {"serialization"},
    {"methods"},
    {"ensemble", "samplers"},
    {"training"},
    {"nn", "preprocessing"},
    {"losses", "corruption"},
    {"data"},
    {"config_utils", "state", "ops"},
]
LAYER_INDICES = {name: index for index, layer in enumerate(LAYERS) for name in layer}


def iterate_package_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name for name in names if name[0] == PACKAGE.name)


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_are_public_and_from_lower_layers(path):
    importer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    for _, imported, *submodule_names in iterate_package_imports(path):
        assert imported == importer or LAYER_INDICES[imported] > LAYER_INDICES[importer]
        assert not any(name.startswith("_") for name in submodule_names)
