"""The names under which built-in classes appear in users' files.

Run keys hold a class name. Saved defenses and pickles hold a module path too. To rename a class,
change its value in the table. To move a class that has a path, add its new path below the old one.
Never change or remove a key.
"""

import sys
from importlib import import_module
from types import ModuleType

from gcdbench.settings import is_builtin

PACKAGE = "gcdbench"

STORED_NAMES = {
    # Stored name, relative to the package: the class's current name. A class's first entry is the
    # one that is written.
    "defenses.aaa.AAA": "AAA",
    "defenses.base.NoDefense": "NoDefense",
    "defenses.blacklight.Blacklight": "Blacklight",
    "defenses.stateful.blacklight.Blacklight": "Blacklight",
    "defenses.chain.Chain": "Chain",
    "defenses.controls.LabelOnly": "LabelOnly",
    "defenses.label_only.LabelOnly": "LabelOnly",
    "defenses.controls.Rounded": "Rounded",
    "defenses.rounded.Rounded": "Rounded",
    "defenses.controls.TopK": "TopK",
    "defenses.top_k.TopK": "TopK",
    "defenses.feature_noise.FeatureNoise": "FeatureNoise",
    "defenses.gcd.GCD": "GCD",
    "defenses.lookalike.Lookalike": "Lookalike",
    "defenses.stateful.lookalike.defense.Lookalike": "Lookalike",
    "defenses.lookalike_gates.Outline": "Outline",
    "defenses.stateful.lookalike.gates.Outline": "Outline",
    "defenses.lookalike_gates.Recognition": "Recognition",
    "defenses.stateful.lookalike.gates.Recognition": "Recognition",
    "defenses.noise.InputNoise": "InputNoise",
    "defenses.input_noise.InputNoise": "InputNoise",
    "defenses.noise.OutputNoise": "OutputNoise",
    "defenses.output_noise.OutputNoise": "OutputNoise",
    "defenses.noise.RandomLogitScaling": "RandomLogitScaling",
    "defenses.logit_scaling.RandomLogitScaling": "RandomLogitScaling",
    "defenses.counter_samples.CounterSamples": "CounterSamples",
    "defenses.dld.DLD": "DLD",
    "defenses.unig.UniG": "UniG",
    # Layers in a pickled result of `defend`
    "models.networks.Block": "ResidualBlock",
    "models.networks.Normalized": "NormalizeWrapper",
    "models.huggingface.Reversed": "BgrWrapper",
    "models.layout.AdaptedFunction": "PreprocessedFunction",
    "models.layout.ChannelsLast": "ChannelsLastWrapper",
    "models.layout.Layout": "Layout",
    "models.whole.Graph": "GraphModuleWrapper",
    # Attacks
    "ADBA": "ADBA",
    "Auto": "Auto",
    "Bandit": "Bandit",
    "Bands": "Bands",
    "Blinded": "Blinded",
    "BruSLe": "BruSLe",
    "CGBA": "CGBA",
    "Camouflage": "Camouflage",
    "Distill": "Distill",
    "EOT": "EOT",
    "GFCS": "GFCS",
    "HopSkipJump": "HopSkipJump",
    "InL2": "InL2",
    "LabelBands": "LabelBands",
    "InverseMargin": "InverseMargin",
    "InverseScores": "InverseScores",
    "NES": "NES",
    "OARSSquare": "OARSSquare",
    "OnLabels": "OnLabels",
    "Parsimonious": "Parsimonious",
    "Pendulum": "Pendulum",
    "RayS": "RayS",
    "Resend": "Resend",
    "Ruler": "Ruler",
    "SignFlip": "SignFlip",
    "SignHunter": "SignHunter",
    "SimBA": "SimBA",
    "SlopeBands": "SlopeBands",
    "SparseRS": "SparseRS",
    "SpectralFD": "SpectralFD",
    "SpectralLabels": "SpectralLabels",
    "SpectralNES": "SpectralNES",
    "SpectralRefine": "SpectralRefine",
    "SpectralSimulated": "SpectralSimulated",
    "Square": "Square",
    "Stairs": "Stairs",
    "Tiles": "Tiles",
    "Transfer": "Transfer",
    "Weave": "Weave",
    # The defense that check_attack uses
    "contract.InvertibleQuantizer": "InvertibleQuantizer",
    # Datasets and model sources
    "CIFAR10": "CIFAR10",
    "CIFAR100": "CIFAR100",
    "Folder": "Folder",
    "ImageNet": "ImageNet",
    "MNIST": "MNIST",
    "Custom": "Custom",
    "HuggingFace": "HuggingFace",
    "Remote": "Remote",
    "ResNet18": "ResNet18",
    "ResNet20": "ResNet20",
    "RobustResNet18": "RobustResNet18",
    "RobustResNet20": "RobustResNet20",
    "RobustSource": "RobustSource",
    "SmallCNN": "SmallCNN",
    "Timm": "Timm",
    "TorchvisionViT": "TorchvisionViT",
}


def get_stored_name(cls: type) -> str:
    """Return the name of `cls` in a run's key."""
    stored_names = _find_stored_names(cls)
    return stored_names[0].rpartition(".")[2] if stored_names else cls.__name__


def get_stored_path(cls: type) -> str:
    """Return the qualified name of `cls` in a saved defense."""
    stored_names = _find_stored_names(cls)
    return (
        f"{PACKAGE}.{stored_names[0]}" if stored_names else f"{cls.__module__}.{cls.__qualname__}"
    )


def register_stored_paths(*classes: type) -> None:
    """Make each class importable at all of its stored paths, which is how pickle finds it."""
    for cls in classes:
        for stored_name in _find_stored_names(cls):
            module_name, _, class_name = f"{PACKAGE}.{stored_name}".rpartition(".")
            try:
                module = import_module(module_name)
            except ModuleNotFoundError:
                module = sys.modules[module_name] = ModuleType(module_name)
            setattr(module, class_name, cls)


def _find_stored_names(cls: type) -> list[str]:
    return [key for key, name in STORED_NAMES.items() if name == cls.__name__ and is_builtin(cls)]
