"""The names that users' programs, commands and spreadsheets rely on. Add to them; remove none."""

import inspect
import json
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import pandas as pd
import pytest
import torch
import yaml
from commands import build_arguments
from omegaconf import OmegaConf

import gcdbench
from gcdbench.attacks import NormAttack, RandomSearch
from gcdbench.cli import main
from gcdbench.cli.compose import compose_config
from gcdbench.contract import build_small_network
from gcdbench.defenses import GCD, Blacklight

CONFIG_KEYS = yaml.safe_load((Path(__file__).parent / "data/public_config_keys.yaml").read_bytes())
CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"

ATTRIBUTES = {
    "gcdbench": "Audit Endpoint EndpointError Evidence Result audit defend evaluate price",
    "gcdbench:Audit": "plot_curves plot_examples report verdicts",
    "gcdbench:Evidence": "check load save",
    "gcdbench:Result": "adversarial asr evidence plot_curves plot_examples summary",
    "gcdbench:Endpoint": "sent",
    "gcdbench.attacks": """ADBA EOT GFCS NES Answer Attack Auto Bandit Blinded BruSLe Camouflage
        Distill HopSkipJump NormAttack OARSSquare OnLabels OneImageAttack Pendulum Queries
        RandomSearch RayS Resend Ruler SearchState SignFlip SignHunter SimBA Square Stairs State
        Tiles Transfer Weave""",
    "gcdbench.attacks:Attack": """start ask tell state_type probes_outside labels_only can_target
        needs threat""",
    "gcdbench.attacks:RandomSearch": "first propose",
    "gcdbench.attacks:OneImageAttack": "search",
    "gcdbench.defenses": """AAA GCD Blacklight Chain Defense FeatureNoise Gate InputNoise LabelOnly
        LogitDefense Lookalike NoDefense OutputNoise RandomLogitScaling Rounded TopK
        DLD UniG CounterSamples allow_compilation cache_on_device""",
    "gcdbench.defenses:Defense": "serve random learned learn fit save load",
    "gcdbench.defenses:LogitDefense": "reshape",
    "gcdbench.defenses:Gate": "fingerprint refuses remembers_refused",
    "gcdbench.defenses:Chain": "of",
    "gcdbench.contract": "check_attack check_defense",
    "gcdbench.errors": "InputError",
    "gcdbench.settings": "Positive",
    "gcdbench.randomness:Streams": "uniform normal signs integers",
    "gcdbench.runtime.classifier": "Classifier",
    "gcdbench.runtime.classifier:Classifier": """read_layer pool_layers replace_layer differentiate
        layers get_feature_shape get_head_name get_head_weight""",
    "gcdbench.data.cifar10": "CLASSES",
    "gcdbench.data.download": "cache_folder",
    "gcdbench.models.sources:ResNet20": "load",
}
RUNTIME_KEYWORDS = "outputs device batch_size"
SIGNATURES = {  # positional parameters in order, and keywords
    "gcdbench:evaluate": (
        "model images labels",
        f"defense attack queries seed targeted targets bits surrogates fast {RUNTIME_KEYWORDS}",
    ),
    "gcdbench:audit": (
        "model images labels",
        f"""defenses eps queries seed surrogates results_dir attacks race rerun bits targeted fast
        {RUNTIME_KEYWORDS}""",
    ),
    "gcdbench:price": ("model images labels", f"defense seed {RUNTIME_KEYWORDS}"),
    "gcdbench:defend": ("model defense", f"seed fast clients {RUNTIME_KEYWORDS}"),
    "gcdbench:Endpoint": ("url", "headers"),
    "gcdbench:Evidence.check": ("self model defense", f"draws seed {RUNTIME_KEYWORDS}"),
    "gcdbench.defenses:Defense.fit": ("self model images labels", "outputs"),
}
ROW_COLUMNS = """image label target attacked success queries first_queries first_steps confirm_draws
    distance stopped outside unbilled refused"""
SUMMARY_COLUMNS = """dataset model defense attack loss samples queries seed targeted norm eps
    attacked asr asr_low asr_high avg_queries median_queries asr_first asr_first_low asr_first_high
    avg_queries_paper total_queries confirm_draws outside unbilled refused acc_drop clean_samples
    bits surrogates current changes computed_on run"""
VERDICT_COLUMNS = """asr asr_low asr_high effort harder harder_low harder_high against_undefended p
    accuracy acc_drop refused best_attack best_attack_wins partial not_run"""
PRICE_KEYS = """clean_samples accuracy undefended_accuracy acc_drop ece brier l1_min l1_avg l1_max
    l1_std top5_agreement zeros refused latency"""


def find_missing(expected, actual):
    return set(expected.split()) - set(actual)


def find_missing_attributes(expected, instance):
    return [name for name in expected.split() if not hasattr(instance, name)]


def iterate_keys(config, prefix=""):
    for key, value in config.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from iterate_keys(value, f"{prefix}{key}.")


@pytest.mark.parametrize("path", ATTRIBUTES)
def test_import_path_has_public_attributes(path):
    assert not find_missing_attributes(ATTRIBUTES[path], resolve_name(path))


@pytest.mark.parametrize("module", ["report.__main__", "models.training", "__main__"])
def test_command_module_exists(module):
    assert find_spec(f"gcdbench.{module}")


@pytest.mark.parametrize("path", SIGNATURES)
def test_function_accepts_public_parameters(path):
    positional_names, keywords = SIGNATURES[path]
    parameters = list(inspect.signature(resolve_name(path)).parameters)
    assert parameters[: len(positional_names.split())] == positional_names.split()
    assert not find_missing(keywords, parameters)


@pytest.mark.parametrize("path", CONFIG_KEYS)
def test_config_has_public_keys(path):
    config = yaml.safe_load((CONFIG_DIRECTORY / f"{path}.yaml").read_bytes())
    if not set(CONFIG_KEYS[path]) <= set(iterate_keys(config)):  # a key may be inherited
        group, _, name = path.partition("/")
        composed_config = OmegaConf.to_container(
            compose_config([f"{group}={name}"] if name else [])
        )
        assert set(CONFIG_KEYS[path]) <= set(
            iterate_keys(composed_config.get(group, composed_config))
        )


@pytest.mark.parametrize("loss", ["log_margin", "prob_margin", "reverse", "tail", "scale_free"])
def test_attack_accepts_loss_name(loss):
    assert gcdbench.attacks.Square(loss=loss).loss == loss


def test_evaluate_result_has_public_columns(net, data):
    result = gcdbench.evaluate(net, *data, queries=2)
    assert not find_missing(ROW_COLUMNS, result.rows)
    assert not find_missing("billed clean confirming evaluated", result.calls)
    assert not find_missing(PRICE_KEYS, gcdbench.price(net, *data, defense=GCD()))


def test_attack_plugin_receives_public_attributes(net, data):
    missing_names_by_call = []

    class InspectingAttack(NormAttack):
        def start(self, s):
            missing_names_by_call.append(find_missing_attributes("surrogates", s.briefing))

        def ask(self, s):
            return self.threat.project(s.clean, s.clean + self.eps / 1000)

        def tell(self, s, answer):
            missing_names_by_call.append(find_missing_attributes("clean t rng", s))
            missing_names_by_call.append(find_missing_attributes("L scores fooled refused", answer))

    class InspectingSearch(RandomSearch):
        def first(self, s):
            return s.clean

        def propose(self, s):
            missing_names_by_call.append(find_missing_attributes("x", s))
            return s.clean

    for attack in InspectingAttack(), InspectingSearch():
        missing_names_by_call.clear()
        gcdbench.evaluate(net, *data, attack=attack, queries=3)
        assert missing_names_by_call
        assert not any(missing_names_by_call)


def test_served_model_has_public_attributes():
    defended_model = gcdbench.defend(build_small_network(), Blacklight(capacity=5), clients=2)
    assert isinstance(defended_model.model, torch.nn.Module)
    assert defended_model(torch.rand(1, 3, 8, 8), client="a").sum() == pytest.approx(1)
    defended_model.forget()


def test_audit_command_writes_public_files_and_columns(user_directory):
    overrides = build_arguments("experiment=audit", "defense=none", "samples=2", "queries=2")
    assert main.run(overrides) == 0
    assert not find_missing(
        "runs clean logs report.html", (path.name for path in Path("out").iterdir())
    )
    assert not find_missing(SUMMARY_COLUMNS, pd.read_csv("out/summary.csv"))
    assert not find_missing(ROW_COLUMNS, pd.read_csv(next(Path("out").glob("runs/*/rows.csv"))))
    verdicts = json.loads(Path("out/verdicts.json").read_bytes())
    assert not find_missing("finished fail_above passed failures verdicts", verdicts)
    assert not find_missing(f"{VERDICT_COLUMNS} advised", verdicts["verdicts"][0])
