"""Lists the selectable configs, for --help and for validating a command."""

from collections.abc import Iterator
from pathlib import Path

from gcdbench.errors import InputError
from gcdbench.storage.catalog import (
    ATTACK_FAMILIES,
    CONFIG_DIRECTORY,
    get_attack_family,
    is_our_attack,
    read_config_comments,
)

CONFIG_GROUPS = ("dataset", "model", "defense", "attack", "experiment")

OPTIONS_HELP = """\
options:
  --config-dir DIR   add your own configs, as DIR/defense/NAME.yaml and so on
  --cfg job          print every setting of the first cell, and run nothing
  -m, --multirun     optional: comma-separated values always define a sweep

exit status: 0 on success, 1 on an error, 3 if an audit exceeds fail_above"""

EXAMPLES_HELP = """\
examples:
  python -m gcdbench defense=gcd attack=square_linf
  python -m gcdbench dataset=cifar10 model=resnet20 defense=none,gcd attack.eps=8/255
  python -m gcdbench experiment=audit defense=gcd,label_only
  python -m gcdbench experiment=table1 model=resnet20 samples=30
  python -m gcdbench dataset=folder dataset.path=photos model=custom \\
      model.factory=my_model.Net model.checkpoint=net.pt defense=gcd
  python -m gcdbench --config-dir my_configs defense=mine
  python -m gcdbench.report results/local       writes tables, figures and report.html"""


def list_available_configs(group: str, config_directory: Path | None) -> dict[str, str]:
    """Return the description of each built-in and user config of `group`, by name."""
    builtin_configs = read_config_comments(CONFIG_DIRECTORY, group)
    user_configs = read_config_comments(config_directory, group) if config_directory else {}
    if conflicting_names := sorted(builtin_configs.keys() & user_configs.keys()):
        raise InputError(
            f"{config_directory}/{group}/{conflicting_names[0]}.yaml is named like a built-in "
            "config. Rename it."
        )
    return builtin_configs | user_configs


def format_help(config_directory: Path | None) -> str:
    sections = ["usage: python -m gcdbench [OPTIONS] KEY=VALUE[,VALUE...] ..."]
    for group in CONFIG_GROUPS:
        configs = list_available_configs(group, config_directory)
        name_width = max(map(len, configs))
        lines = {name: f"{name:<{name_width}}  {text}" for name, text in configs.items()}
        section_lines = _group_attack_lines(lines) if group == "attack" else lines.values()
        sections.append("\n  ".join([f"{group}=", *section_lines]))
    config_text = (CONFIG_DIRECTORY / "config.yaml").read_text(encoding="utf-8")
    setting_lines = [
        line.replace(": ", "=", 1) for line in config_text.splitlines() if "  # " in line
    ]
    sections.append("\n  ".join(["settings, with their defaults:", *setting_lines]))
    return "\n\n".join([*sections, OPTIONS_HELP, EXAMPLES_HELP])


def _group_attack_lines(lines_by_name: dict[str, str]) -> Iterator[str]:
    """Yield the lines under a heading for each family. Users' configs and `none` come last."""
    for family, title in [*ATTACK_FAMILIES.items(), (None, "other")]:
        yield f"{title}:"
        for name, line in lines_by_name.items():
            if get_attack_family(name) == family:
                yield f"  {line} [ours]" if is_our_attack(name) else f"  {line}"
