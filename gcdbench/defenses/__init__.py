"""Defenses. Each maps a batch of images to the scores that are served."""

from gcdbench.defenses.aaa import AAA
from gcdbench.defenses.base import Defense, Gate, LogitDefense, NoDefense
from gcdbench.defenses.chain import Chain
from gcdbench.defenses.counter_samples import CounterSamples
from gcdbench.defenses.dld import DLD
from gcdbench.defenses.feature_noise import FeatureNoise
from gcdbench.defenses.gcd import GCD
from gcdbench.defenses.input_noise import InputNoise
from gcdbench.defenses.label_only import LabelOnly
from gcdbench.defenses.logit_scaling import RandomLogitScaling
from gcdbench.defenses.output_noise import OutputNoise
from gcdbench.defenses.rounded import Rounded
from gcdbench.defenses.serialization import find_subclasses
from gcdbench.defenses.stateful.blacklight import Blacklight
from gcdbench.defenses.stateful.lookalike.defense import Lookalike
from gcdbench.defenses.top_k import TopK
from gcdbench.defenses.unig import UniG
from gcdbench.runtime.compilation import allow_compilation
from gcdbench.runtime.constants import cache_on_device
from gcdbench.storage.stored_names import register_stored_paths

__all__ = [
    "AAA",
    "DLD",
    "GCD",
    "Blacklight",
    "Chain",
    "CounterSamples",
    "Defense",
    "FeatureNoise",
    "Gate",
    "InputNoise",
    "LabelOnly",
    "LogitDefense",
    "Lookalike",
    "NoDefense",
    "OutputNoise",
    "RandomLogitScaling",
    "Rounded",
    "TopK",
    "UniG",
    "allow_compilation",
    "cache_on_device",
]

register_stored_paths(*find_subclasses(Defense))
