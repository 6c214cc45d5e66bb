"""The entry point: parses the flags, and turns errors and signals into exit statuses."""

import argparse
import os
import signal
import sys
import warnings
from pathlib import Path
from typing import NoReturn

import hydra
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from gcdbench.cli import catalog
from gcdbench.cli.command import Command, build_command
from gcdbench.cli.runner import run_command
from gcdbench.errors import InputError
from gcdbench.storage.catalog import CONFIG_DIRECTORY


def main() -> None:
    """Run the command line in `sys.argv`, and exit with its status."""
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"
    signal.signal(signal.SIGTERM, _raise_interrupt)
    try:
        sys.exit(run(sys.argv[1:]))
    except YAMLError as error:
        sys.exit(f"Error: a config is not valid YAML: {error}")
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
    except (HydraException, OmegaConfBaseException) as error:
        sys.exit(f"Error: {str(error).split('See https')[0].strip()}")
    except KeyboardInterrupt as interrupt:
        print("Stopped. Finished images are kept; the same command resumes.", file=sys.stderr)
        sys.exit(128 + (interrupt.args[0] if interrupt.args else signal.SIGINT))


def _raise_interrupt(signal_number: int, _frame: object) -> NoReturn:
    """Handle a signal like Ctrl-C, which stops workers and cancels queued jobs."""
    raise KeyboardInterrupt(signal_number)


def run(arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    options, unknown_arguments = _create_parser().parse_known_intermixed_args(arguments)
    config_directory = options.config_dir
    if config_directory and not config_directory.is_dir():
        raise InputError(f"--config-dir: there is no directory {config_directory}.")
    if options.help:
        print(catalog.format_help(config_directory))
        return 0
    if unknown_arguments:
        raise InputError(
            f"The option {unknown_arguments[0].partition('=')[0]} is not supported. See --help."
        )
    for argument in options.overrides:
        if "=" not in argument and not argument.startswith("~"):
            raise InputError(f"Write {argument!r} as KEY=VALUE, without spaces. See --help.")
    if (options.resolve or options.package) and not options.cfg:
        raise InputError("--resolve and --package require --cfg.")
    command = build_command(options.overrides, config_directory)
    if flags := _get_inspection_flags(options):
        _inspect_config(command, flags)
        return 0
    return run_command(command)


def _create_parser() -> argparse.ArgumentParser:
    """Declare the supported flags of Hydra. The others would bypass the built-in config."""
    parser = argparse.ArgumentParser("python -m gcdbench", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-cd", "--config-dir", type=Path)
    parser.add_argument("-m", "--multirun", "-r", "--run", action="store_true")  # always a sweep
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
    parser.add_argument("-p", "--package")
    parser.add_argument("--resolve", action="store_true")
    inspection_group = parser.add_mutually_exclusive_group()
    inspection_group.add_argument("-i", "--info", nargs="?", const="all")
    inspection_group.add_argument("--hydra-help", action="store_true")
    inspection_group.add_argument("--version", action="store_true")
    return parser


def _get_inspection_flags(options: argparse.Namespace) -> list[str]:
    """Return the flags that make Hydra print information and run nothing."""
    if options.cfg and options.info:
        raise InputError("--cfg and --info cannot be combined.")
    flags = []
    for name in ("cfg", "package", "resolve", "info", "hydra_help", "version"):
        if value := getattr(options, name):
            flag = f"--{name.replace('_', '-')}"
            flags.append(flag if value is True else f"{flag}={value}")
    return flags


def _inspect_config(command: Command, flags: list[str]) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them
    # Hydra composes its own help without this project's config groups.
    sys.argv[1:] = flags if "--hydra-help" in flags else [*command.first_cell_overrides, *flags]
    hydra.main(str(CONFIG_DIRECTORY), "config")(lambda _: None)()
