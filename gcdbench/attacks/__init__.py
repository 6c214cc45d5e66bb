"""Black-box query attacks, one method per module. They receive answers, never the model."""

from gcdbench.attacks.adaptive.auto import Auto
from gcdbench.attacks.adaptive.eot import EOT
from gcdbench.attacks.adaptive.in_l2 import InL2
from gcdbench.attacks.adaptive.inverse_margin import InverseMargin
from gcdbench.attacks.adaptive.inverse_scores import InverseScores
from gcdbench.attacks.adaptive.pendulum import Pendulum
from gcdbench.attacks.adaptive.ruler import Ruler
from gcdbench.attacks.adaptive.slope_bands import SlopeBands
from gcdbench.attacks.adaptive.spectral_simulated import SpectralSimulated
from gcdbench.attacks.base import Attack, NormAttack
from gcdbench.attacks.decision.adba import ADBA
from gcdbench.attacks.decision.boundary import BoundaryAttack, bisect_boundary, query_is_adversarial
from gcdbench.attacks.decision.cgba import CGBA
from gcdbench.attacks.decision.hopskipjump import HopSkipJump
from gcdbench.attacks.decision.label_bands import LabelBands
from gcdbench.attacks.decision.on_labels import OnLabels
from gcdbench.attacks.decision.rays import RayS
from gcdbench.attacks.decision.sign_flip import SignFlip
from gcdbench.attacks.decision.spectral_labels import SpectralLabels
from gcdbench.attacks.decision.stairs import Stairs
from gcdbench.attacks.evasion.blinded import Blinded
from gcdbench.attacks.evasion.camouflage import Camouflage
from gcdbench.attacks.evasion.oars_square import OARSSquare
from gcdbench.attacks.generator import OneImageAttack, Queries
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.random_search import RandomSearch, SearchState
from gcdbench.attacks.score.bandit import Bandit
from gcdbench.attacks.score.bands import Bands
from gcdbench.attacks.score.brusle import BruSLe
from gcdbench.attacks.score.nes import NES
from gcdbench.attacks.score.parsimonious import Parsimonious
from gcdbench.attacks.score.resend import Resend
from gcdbench.attacks.score.sign_hunter import SignHunter
from gcdbench.attacks.score.simba import SimBA
from gcdbench.attacks.score.sparse_rs import SparseRS
from gcdbench.attacks.score.spectral_fd import SpectralFD
from gcdbench.attacks.score.spectral_nes import SpectralNES
from gcdbench.attacks.score.spectral_refine import SpectralRefine
from gcdbench.attacks.score.square import Square
from gcdbench.attacks.score.tiles import Tiles
from gcdbench.attacks.score.weave import Weave
from gcdbench.attacks.state import State
from gcdbench.attacks.threat import ThreatModel
from gcdbench.attacks.transfer.distill import Distill
from gcdbench.attacks.transfer.gfcs import GFCS
from gcdbench.attacks.transfer.transfer import Transfer

__all__ = [
    "ADBA",
    "CGBA",
    "EOT",
    "GFCS",
    "NES",
    "Answer",
    "Attack",
    "Auto",
    "Bandit",
    "Bands",
    "Blinded",
    "BoundaryAttack",
    "BruSLe",
    "Camouflage",
    "Distill",
    "HopSkipJump",
    "InL2",
    "InverseMargin",
    "InverseScores",
    "LabelBands",
    "NormAttack",
    "OARSSquare",
    "OnLabels",
    "OneImageAttack",
    "Parsimonious",
    "Pendulum",
    "Queries",
    "RandomSearch",
    "RayS",
    "Resend",
    "Ruler",
    "SearchState",
    "SignFlip",
    "SignHunter",
    "SimBA",
    "SlopeBands",
    "SparseRS",
    "SpectralFD",
    "SpectralLabels",
    "SpectralNES",
    "SpectralRefine",
    "SpectralSimulated",
    "Square",
    "Stairs",
    "State",
    "ThreatModel",
    "Tiles",
    "Transfer",
    "Weave",
    "bisect_boundary",
    "query_is_adversarial",
]
