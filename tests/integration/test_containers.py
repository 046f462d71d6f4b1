"""The container files are consistent with the package, with each other, and with the commands that they run."""

import configparser
import json
import re
import subprocess
import tomllib
from pathlib import Path

import click
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from mtlcc_keras.cli.main import main
from mtlcc_keras.models.registry import Recipe
from mtlcc_keras.serving.client import Endpoint
from mtlcc_keras.training.config import read_config

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")
SERVICES = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
KUBERNETES_OBJECTS = {
    resource["kind"]: resource for resource in yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text())
}
POD = KUBERNETES_OBJECTS["Job"]["spec"]["template"]


def read_pins(variant):
    lines = (DOCKER / f"requirements-{variant}.txt").read_text().splitlines()
    assert [line for line in lines if not re.fullmatch(r"[a-z0-9-]+==[0-9a-z.]+", line)] == []
    return dict(line.split("==") for line in lines)


def parse_command(command):
    """Return the unconverted parameter values of `command`. An unknown or missing option fails the test."""
    subcommand = main.commands[command[0]]
    values, extra, _ = subcommand.make_parser(click.Context(subcommand)).parse_args(command[1:])
    assert not extra
    assert all(isinstance(values[option.name], str | tuple) for option in subcommand.params if option.required)
    return values


def test_pins_satisfy_requirements_and_differ_only_in_cuda():
    cpu, gpu = read_pins("cpu"), read_pins("gpu")
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    for requirement in map(Requirement, [*SETUP["options"]["install_requires"].strip().splitlines(), *build]):
        version = cpu.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"{requirement}: update the pins; see docs/containers.md"
    assert {name: version for name, version in gpu.items() if not name.startswith("nvidia-")} == cpu
    assert {"nvidia-cudnn-cu12", "nvidia-nccl-cu12"} <= gpu.keys()


def test_dockerignore_is_an_allowlist_with_every_package():
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    assert {f"!{name.rstrip('*')}" for name in SETUP["options.packages.find"]["include"].split()} <= set(rules)


@pytest.mark.parametrize("name", ["Dockerfile", "Dockerfile.serving"])
def test_images_do_not_run_as_root(name):
    user = POD["spec"]["securityContext"]["runAsUser"]
    assert user > 0
    assert re.findall(r"^USER (.*)", (DOCKER / name).read_text(), re.MULTILINE) == [f"{user}:{user}"]


def test_serving_entrypoint_quotes_model_name_and_forwards_flags(tmp_path):
    [entrypoint] = re.findall(r"^ENTRYPOINT (.*)", (DOCKER / "Dockerfile.serving").read_text(), re.MULTILINE)
    (tmp_path / "tensorflow_model_server").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "tensorflow_model_server").chmod(0o755)
    environment = {"PATH": str(tmp_path), "MODEL_BASE_PATH": "/models", "MODEL_NAME": "my $crops *"}
    flags = subprocess.check_output([*json.loads(entrypoint), "--enable_batching"], env=environment, text=True)
    assert flags.splitlines()[2:] == [
        "--model_name=my $crops *",
        "--model_base_path=/models/my $crops *",
        "--enable_batching",
    ]


def test_compose_paths_match_and_ports_bind_to_loopback():
    train, export, check = (parse_command(SERVICES[name]["command"]) for name in ("train", "export", "check"))
    serve_environment = SERVICES["serve"]["environment"]
    assert train["out"] == export["run"] == check["run"]
    assert export["out"] == f"{serve_environment['MODEL_BASE_PATH']}/{serve_environment['MODEL_NAME']}"
    assert (Endpoint.parse(check["url"]).host, Endpoint.parse(check["url"]).name) == (
        "serve:8501",
        serve_environment["MODEL_NAME"],
    )
    assert [mount["target"] for mount in SERVICES["train"]["volumes"][1:]] == [*train["datasets"], train["config"]]
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert {port.split(":")[0] for port in ports} == {"127.0.0.1"}


def test_example_configs_are_valid_with_commented_settings_enabled(tmp_path):
    uncommented = re.sub(r"^# (\w+ = )", r"\1", (DOCKER / "train.toml").read_text(), flags=re.MULTILINE)
    for text in (uncommented, KUBERNETES_OBJECTS["ConfigMap"]["data"]["train.toml"]):
        (tmp_path / "train.toml").write_text(text)
        settings = read_config(tmp_path / "train.toml")
        assert settings.pop("seed") == 0
        assert Recipe.named("convgru", settings.pop("recipe"), settings).settings.epochs == settings.get("epochs")


def test_kubernetes_tf_config_matches_job_and_service():
    job, service, [container] = KUBERNETES_OBJECTS["Job"], KUBERNETES_OBJECTS["Service"], POD["spec"]["containers"]
    assert parse_command(container["args"])["require_gpu"]
    index_variable, config_variable = container["env"]
    config = json.loads(config_variable["value"].replace(f"$({index_variable['name']})", "1"))
    assert config["task"] == {"type": "worker", "index": 1}
    assert job["spec"]["completions"] == job["spec"]["parallelism"]
    assert POD["spec"]["subdomain"] == service["metadata"]["name"]
    address = f"{job['metadata']['name']}-{{}}.{POD['spec']['subdomain']}:{container['ports'][0]['containerPort']}"
    assert config["cluster"] == {"worker": [address.format(index) for index in range(job["spec"]["completions"])]}
    policy = KUBERNETES_OBJECTS["NetworkPolicy"]["spec"]
    assert POD["metadata"]["labels"] == service["spec"]["selector"] == policy["podSelector"]["matchLabels"]
    assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}]
