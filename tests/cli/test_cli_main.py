"""The command line, end to end."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import CommandProcess, build_arguments, read_rows, read_runs, read_summary, run_cli

from gcdbench.cli import catalog, main
from gcdbench.cli.command import build_command
from gcdbench.cli.compose import compose_config
from gcdbench.errors import InputError
from gcdbench.report.__main__ import write_report
from gcdbench.storage.catalog import get_audit_suite
from gcdbench.storage.store import Store

pytestmark = pytest.mark.usefixtures("user_directory")
EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "docs" / "examples"


def test_default_command_without_data_stores_results(capsys):
    assert main.run(["defense=gcd", "attack=square_linf", "samples=20", "queries=20"]) == 0
    assert "square_linf" in capsys.readouterr().out
    assert read_runs("results/local")[0].price["accuracy"] > 90
    assert read_summary("results/local").acc_drop.tolist() == [0]


def test_help_lists_every_config(capsys):
    main.run(["--help"])
    help_text = capsys.readouterr().out
    for group in catalog.CONFIG_GROUPS:
        for name, description in catalog.read_config_comments(
            catalog.CONFIG_DIRECTORY, group
        ).items():
            assert description
            assert re.search(rf"^ +{name}  +{re.escape(description)}", help_text, re.MULTILINE)


def test_api_import_loads_neither_hydra_nor_matplotlib():
    code = "import sys; from gcdbench import evaluate, defend; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" in module_names
    assert not {"hydra", "matplotlib"} & set(module_names)


@pytest.mark.parametrize(
    ("override", "expected_name"),
    [("defense=gdc", "gcd"), ("attack=sqare_linf", "square_linf"), ("sample=3", "samples")],
)
def test_misspelled_name_suggests_closest_match(override, expected_name):
    with pytest.raises(InputError, match=f"mean '?{expected_name}"):
        run_cli(override)


def test_unparsable_override_reports_key_without_value():
    with pytest.raises(InputError, match=r"'\+model\.token' cannot be read") as error:
        run_cli("+model.token=[s3cret")
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("attack.eps=12.75", "use eps=0.05"),
        ("attack.eps=-1", "greater than or equal to 0"),
        ("queries=0", "queries=0"),
        ("samples=25", "there are 24 images"),
        ("model.checkpoint=nowhere.pt", "nowhere.pt is missing"),
        ("model.factory=nowhere.Net", "Cannot import"),
        ("dataset.path=nowhere", "no directory nowhere"),
        ("device=tpu", "not available"),
    ],
)
def test_invalid_setting_fails_before_any_run(override, message, capsys):
    assert run_cli(override) == 1
    error_output = capsys.readouterr().err
    assert message in error_output
    assert "traceback" not in error_output.lower()
    assert not read_runs()


def test_missing_resnet18_checkpoint_reports_training_command(capsys):
    assert main.run(["dataset=mnist", "model=resnet18", "data_root=empty"]) == 1
    assert "python -m gcdbench.models.training" in capsys.readouterr().err


def test_chance_accuracy_fails_without_allow_chance(capsys):
    untrained_overrides = [
        "model.factory=gcdbench.models.networks.small_cnn",
        "queries=2",
    ]
    assert main.run(untrained_overrides) == 1
    assert "class order" in capsys.readouterr().err
    assert main.run([*untrained_overrides, "allow_chance=true"]) == 0


def test_sweep_with_failed_cells_lists_them_and_runs_others(capsys):
    assert (
        run_cli(
            "defense=rfd,none",
            "defense.layer=nowhere",
            "attack=square_linf,sign_linf",
            "attack.eps=2/255",
        )
        == 1
    )
    assert capsys.readouterr().err.count("defense=rfd") == 2
    assert read_summary().eps.tolist() == pytest.approx([2 / 255] * 2, abs=1e-4)


def test_override_in_sweep_applies_to_configs_that_define_it():
    assert run_cli("defense=none,gcd", "defense.xi=0.3") == 0
    assert [run.manifest["defense"].get("xi") for run in read_runs()] == [0.3, None]


def test_audit_with_few_classes_reports_only_tail_loss_as_skipped(capsys, skip_report_page):
    for directory in list(Path("photos").iterdir()):
        if int(directory.name) > 2:
            shutil.rmtree(directory)
    overrides = ["+model.args.classes=3", "model.checkpoint=null", "samples=2", "queries=5"]
    assert run_cli("experiment=audit", "defense=label_only", *overrides) == 0
    skip_messages = re.findall("Skipped: .*", capsys.readouterr().err)
    assert skip_messages == ["Skipped: The tail loss needs 5 classes; the model has 3."]
    skipped_attacks = read_runs()[0].manifest["skipped"]
    assert {"inverse_scores", "blinded", "distill", "transfer"} <= set(skipped_attacks)
    assert 0 < len(read_runs()) == len(set(get_audit_suite()["always"]) - set(skipped_attacks))


def test_audit_with_selected_attacks_reports_each_skipped_one(capsys, skip_report_page):
    overrides = "attack=square_linf,inverse_scores,transfer", "samples=2", "queries=2"
    assert run_cli("experiment=audit", "defense=ornd", *overrides) == 0
    skip_messages = re.findall(r"Skipped: (\w+) needs", capsys.readouterr().err)
    assert skip_messages == ["InverseScores", "Transfer"]


@pytest.mark.parametrize(
    ("experiment", "cell_count"), [("table1", 42), ("table2", 60), ("table3", 5), ("table4", 9)]
)
def test_paper_experiment_has_expected_cell_count(experiment, cell_count):
    config = compose_config([f"experiment={experiment}"])
    assert (config.samples, config.queries) == (1000, 1000)
    for group, names in config.hydra.sweeper.params.items():
        assert set(names.split(",")) <= set(
            catalog.read_config_comments(catalog.CONFIG_DIRECTORY, group)
        )
        cell_count /= len(names.split(","))
    assert cell_count == 1


@pytest.mark.parametrize(
    "launcher_overrides",
    [["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]],
    ids=["joblib", "submitit_local"],
)
def test_parallel_launcher_matches_serial_rows(launcher_overrides):
    command = CommandProcess(*build_arguments("defense=rls,irnd", *launcher_overrides))
    run_cli("defense=rls,irnd", "results_dir=serial")
    status, output = command.wait_for_exit()
    assert status == 0, output
    assert read_rows() == read_rows("serial")


def test_example_plugins_appear_in_report_and_rerun_after_edit(user_directory):
    shutil.copytree(EXAMPLES_DIRECTORY, user_directory, dirs_exist_ok=True)
    command_line = [
        "--config-dir",
        "configs",
        *build_arguments("defense=blend", "attack=speckle,reverse"),
    ]
    status, output = CommandProcess(*command_line).wait_for_exit()
    assert status == 0, output
    write_report(Store(Path("out")), None)
    (attack_table_path,) = Path("out/tables").glob("attacks-*.tex")
    for path in (attack_table_path, Path("out/report.html")):
        assert "blend" in path.read_text().lower()
        assert "speckle" in path.read_text().lower()

    source_path = Path("my_attack.py")
    source_path.write_text(source_path.read_text().replace("< self.share", "< 2 * self.share"))
    assert CommandProcess(*command_line).wait_for_exit()[0] == 0
    assert sorted(read_summary().attack) == ["reverse", "speckle", "speckle"]


def test_user_config_with_builtin_name_raises_input_error():
    Path("mine/defense").mkdir(parents=True)
    Path("mine/defense/gcd.yaml").write_text("_target_: my_defense.Blend\n")
    with pytest.raises(InputError, match="like a built-in"):
        main.run(["--config-dir", "mine", "defense=gcd"])


def test_invalid_yaml_reports_file_without_traceback():
    Path("mine/defense").mkdir(parents=True)
    Path("mine/defense/invalid.yaml").write_text("_target_: [\n")
    command = [sys.executable, "-m", "gcdbench", "--config-dir", "mine", "defense=invalid"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr[:6]) == (1, "", "Error:")
    assert "invalid.yaml" in process.stderr


def test_path_with_backslashes_is_accepted():
    assert run_cli("dataset.path=.\\photos\\", "results_dir=.\\out\\", "queries=1") == 0
    assert len(read_runs()) == 1


def test_public_model_path_with_special_characters_is_accepted():
    command = build_command(["public_model=my models/resnet18 (1).pt"], None)
    assert compose_config(command.cells[0]).public_model == "my models/resnet18 (1).pt"


def test_defenses_joined_by_plus_build_chain():
    assert run_cli("defense=irnd+rls+top_k", "defense.first.sigma=0.02", "queries=2") == 0
    chain_description = read_runs()[0].manifest["defense"]
    assert chain_description["first"]["sigma"] == 0.02
    assert [chain_description["then"][part]["class"] for part in ("first", "then")] == [
        "RandomLogitScaling",
        "TopK",
    ]


@pytest.fixture
def shorten_fitting(monkeypatch):
    monkeypatch.setattr("gcdbench.defenses.feature_noise.COARSE_SAMPLE_COUNT", 24)
    monkeypatch.setattr("gcdbench.defenses.feature_noise.FINE_SAMPLE_COUNT", 24)


def test_fitted_defense_uses_only_held_out_images(capsys, shorten_fitting):
    assert run_cli("defense=rfd", "queries=2") == 0
    (run,) = read_runs()
    assert run.manifest["defense"]["sigma"] > 0
    assert run.manifest["clean_samples"] == 12
    assert run_cli("defense=rfd", "samples=13") == 1
    assert "only the first 12" in capsys.readouterr().err


def test_default_samples_above_image_count_uses_all_images():
    arguments = [line for line in build_arguments("queries=1") if not line.startswith("samples=")]
    assert main.run(arguments) == 0
    assert read_summary().samples.tolist() == [24]


def test_default_samples_with_fitted_defense_gives_all_cells_its_images(capsys, shorten_fitting):
    arguments = build_arguments("queries=1", "defense=none,rfd")
    assert main.run([line for line in arguments if not line.startswith("samples=")]) == 0
    assert read_summary().samples.tolist() == [12, 12]
    assert capsys.readouterr().err.count("samples=12, since the last 12 of the 24 images") == 1


def test_results_dir_with_interpolation_is_resolved():
    assert run_cli("results_dir=out/${seed}", "seed=3", "queries=1") == 0
    assert read_summary("out/3").seed.tolist() == [3]


def test_race_with_attack_none_runs_other_attacks():
    assert run_cli("race=true", "attack=none,square_linf,reverse", "queries=1") == 0
    assert len(read_runs()) == 2
