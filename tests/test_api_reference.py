"""docs/api.md is generated from the docstrings, and must match them."""

import re
import runpy
from pathlib import Path

import pytest

import gcdbench
from gcdbench import attacks, defenses

ROOT_DIRECTORY = Path(__file__).parents[1]
REFERENCE = (ROOT_DIRECTORY / "docs/api.md").read_text(encoding="utf-8")


def test_api_reference_matches_docstrings():
    script = runpy.run_path(str(ROOT_DIRECTORY / "scripts/write_api_reference.py"))
    is_current = script["render_api_reference"]() == REFERENCE
    assert is_current, "docs/api.md is stale: run `make docs`"


@pytest.mark.parametrize("module", [gcdbench, attacks, defenses])
def test_api_reference_lists_every_export(module):
    assert set(module.__all__) <= set(re.findall(r"^### `(\w+)`$", REFERENCE, re.MULTILINE))
