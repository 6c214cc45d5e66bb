"""The attack catalog: families, origins, and their use in --help and in error messages."""

import re

import pytest
import yaml
from toy_models import ATTACKS

from gcdbench.cli.catalog import format_help
from gcdbench.cli.overrides import get_selected_configs, parse_overrides
from gcdbench.errors import InputError
from gcdbench.experiment.suite import build_audit_attacks
from gcdbench.storage import catalog


def select_attack(name, config_directory=None):
    return get_selected_configs(parse_overrides([f"attack={name}"]), config_directory)


def find_heading(help_text, name):
    preceding_text = help_text[: re.search(rf"^    {name}  ", help_text, re.MULTILINE).start()]
    return re.findall(r"^  (\S.*):$", preceding_text, re.MULTILINE)[-1]


def test_attack_configs_all_declare_family_and_origin():
    for name in ATTACKS:  # without defaults, since a variant of a published attack may be ours
        config = yaml.safe_load((catalog.CONFIG_DIRECTORY / f"attack/{name}.yaml").read_bytes())
        assert config["_catalog_"]["family"] in catalog.ATTACK_FAMILIES, name
        assert config["_catalog_"]["origin"] in ("ours", "published"), name


@pytest.mark.parametrize("norm", catalog.AUDIT_EXPERIMENTS)
def test_audit_conditional_attacks_all_declare_needs(norm):
    """Otherwise a default audit would report them as skipped for most defenses."""
    suite = catalog.get_audit_suite(norm)
    attacks = dict(build_audit_attacks(None, norm))
    assert all(attacks[name].needs for name in suite["refusals"] + suite["surrogates"])


def test_is_our_attack_variant_of_published_attack_returns_true():
    names = ["square_linf", "reverse", "tiles", "none", "unknown"]
    assert list(filter(catalog.is_our_attack, names)) == ["reverse", "tiles"]


def test_format_help_user_attack_with_long_name_is_listed_under_other(tmp_path):
    user_name = "a_name_that_is_longer_than_any_builtin_one"
    (tmp_path / "attack").mkdir()
    (tmp_path / f"attack/{user_name}.yaml").write_text("# Mine: a test\n")
    help_text = format_help(tmp_path)
    assert f"{user_name}  Mine: a test\n" in help_text
    assert find_heading(help_text, user_name) == "other"
    assert find_heading(help_text, "hopskipjump_linf") == "decision-based (hard-label)"
    assert find_heading(help_text, "square_linf") == "score-based"
    assert re.search(r"^    tiles  .* \[ours\]$", help_text, re.MULTILINE)
    assert not re.search(r"^    square_linf  .*ours", help_text, re.MULTILINE)


@pytest.mark.parametrize("name", ["autoattack", "AutoAttack", "auto_attack", "apgd-ce", "pgd_l2"])
def test_select_attack_white_box_name_points_to_audit(name):
    with pytest.raises(InputError, match=r"white-box reference.*experiment=audit") as error:
        select_attack(name)
    assert "Did you mean" not in str(error.value)


def test_select_attack_user_config_with_white_box_name_is_selected(tmp_path):
    (tmp_path / "attack").mkdir()
    (tmp_path / "attack/pgd.yaml").write_text("# Mine: a test\n")
    assert select_attack("pgd", tmp_path) == {"attack": ["pgd"]}
