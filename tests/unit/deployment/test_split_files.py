"""The split deployment's Compose file and Kubernetes manifests. No engine or cluster takes part."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

from tests.support.install import ROOT
from triton_omni.cli import _commands
from triton_omni.cli.options import read_settings
from triton_omni.settings import API_KEY_VARIABLE, CLUSTER_KEY_VARIABLE
from triton_omni.settings.addresses import launched_args

DOCKER = ROOT / "docker"
OLDEST_KUBERNETES = "1.30"
UNLOADING_S = 30

MANIFESTS = [
    manifest
    for path in sorted((DOCKER / "kubernetes").iterdir())
    for manifest in yaml.safe_load_all(path.read_text())
]
SERVICES = yaml.safe_load((DOCKER / "compose.split.yaml").read_text())["services"]


def of_kind(kind):
    return {each["metadata"]["name"]: each["spec"] for each in MANIFESTS if each["kind"] == kind}


PODS = {
    spec["template"]["metadata"]["labels"]["component"]: spec["template"]
    for spec in of_kind("Deployment").values()
}
CONTAINERS = {name: pod["spec"]["containers"][0] for name, pod in PODS.items()}
AUTOSCALED = of_kind("HorizontalPodAutoscaler")["triton-omni-dit"]["metrics"][0]["external"]["metric"]


def parse(arguments, **variables):
    """The values of a `triton-omni` command line's flags. Compose fills in a string, and then splits it."""
    if isinstance(arguments, str):
        arguments = shlex.split(
            re.sub(r"\$\{(\w+):-(.*?)\}", lambda m: variables.get(*m.groups()), arguments)
        )
    name, *flags = arguments
    return _commands.commands[name].make_context(name, flags).params


def settings_of(arguments):
    values = parse(arguments)
    del values["triton_args"]
    return read_settings(values.pop("config"), values)


def open_in_container(arguments, has_api_key):
    """The ports that listen beyond the container's loopback, behind the entry point's --host."""
    changes = {"host": "0.0.0.0", "api_key": "key" if has_api_key else None}
    settings = settings_of(arguments).model_copy(update=changes)
    listeners = launched_args(settings, parse(arguments)["triton_args"]).listeners
    ports = {name: getattr(settings, f"{name.lower()}_port") for name in listeners}
    return {settings.openai_port, *(ports[name] for name in ports if listeners[name] == "0.0.0.0")} - {None}


def selected(labels):
    return {name for name, pod in PODS.items() if labels.items() <= pod["metadata"]["labels"].items()}


def port_number(component, name):
    return next(port["containerPort"] for port in CONTAINERS[component]["ports"] if port["name"] == name)


def behind(address):
    """The component and the container's port that a Service's HOST:PORT leads to."""
    host, _, number = address.partition(":")
    service = of_kind("Service")[host]
    (component,) = selected(service["selector"])
    (port,) = [port for port in service["ports"] if port["port"] == int(number)]
    return component, port_number(component, port["targetPort"])


def test_every_manifest_fits_its_schema():
    for manifest in MANIFESTS:
        kubernetes_validate.validate(manifest, OLDEST_KUBERNETES, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError, match="maxReplica"):
        kubernetes_validate.validate({**MANIFESTS[0], "maxReplica": 1}, OLDEST_KUBERNETES, strict=True)


@pytest.mark.parametrize("name", ["compose.yaml", "compose.split.yaml"])
def test_a_compose_file_fits_its_schema(name):
    schema = json.loads((Path(__file__).parent / "schemas" / "compose-spec.json").read_text())
    document = yaml.safe_load((DOCKER / name).read_text())
    jsonschema.validate(document, schema)
    with pytest.raises(jsonschema.ValidationError, match="shm_sise"):
        jsonschema.validate({**document, "services": {"typo": {"shm_sise": "1gb"}}}, schema)


def test_the_single_server_command_lines_parse():
    for service in yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"].values():
        assert f"127.0.0.1:8080:{settings_of(service['command']).openai_port}" in service["ports"]


def test_with_an_api_key_compose_offers_only_the_routes_and_the_metrics():
    single = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
    for service in *single.values(), SERVICES["front"]:
        assert API_KEY_VARIABLE in service["environment"]
        assert open_in_container(service["command"], has_api_key=True) == {8080, 8002}
        assert open_in_container(service["command"], has_api_key=False) == {8080, 8000, 8001, 8002}


@pytest.mark.parametrize(
    "commands",
    [
        [CONTAINERS[name]["args"] for name in ("master", "front", "dit")],
        *([SERVICES[name]["command"] for name in ("master", "front", dit)] for dit in ("dit-1", "dit-2")),
    ],
    ids=["kubernetes", "compose-1", "compose-2"],
)
def test_the_command_lines_parse_and_make_one_deployment(commands):
    master, front, dit = commands[0], *map(settings_of, commands[1:])
    assert [front.runs(stage) for stage in ("coordinator", "ar", "dit")] == [True, True, False]
    assert [dit.runs(stage) for stage in ("coordinator", "ar", "dit")] == [False, False, True]
    for shared in ("model", "revision", "precision", "kv_store", "mooncake_master"):
        assert getattr(front, shared) == getattr(dit, shared)
    assert master[:2] == ["mooncake_master", f"--rpc_port={front.mooncake_master.partition(':')[2]}"]


def test_every_server_of_the_real_model_is_pinned_to_one_commit():
    single = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]["bagel"]
    composed = [each["command"] for each in (single, SERVICES["front"], SERVICES["dit-1"], SERVICES["dit-2"])]
    pods = [CONTAINERS[name]["args"] for name in ("front", "dit")]
    (revision,) = {settings_of(command).revision for command in (*composed, *pods)}
    assert re.fullmatch(r"[0-9a-f]{40}", revision)
    for command in composed:
        values = parse(command, MODEL="someone/else")
        assert (values["model"], values["revision"]) == ("someone/else", None)


def test_the_master_has_the_flags_that_it_is_given():
    if not (master := shutil.which("mooncake_master", path=Path(sys.executable).parent)):
        pytest.skip("the mooncake extra is not installed")
    usage = subprocess.run([master, "--help"], capture_output=True, text=True, timeout=60).stdout
    assert CONTAINERS["master"]["args"] == SERVICES["master"]["command"]
    assert "--metrics_host=127.0.0.1" in SERVICES["master"]["command"], "that port also lists the keys"
    for flag in CONTAINERS["master"]["args"][1:]:
        assert f" -{flag.lstrip('-').partition('=')[0]} (" in usage


def test_compose_finds_its_replicas_hides_inner_ports_and_waits_for_the_drain():
    front = settings_of(SERVICES["front"]["command"])
    assert front.mooncake_master.partition(":")[0] == "master"
    assert [name for name, service in SERVICES.items() if "ports" in service] == ["front"]
    assert all(port.startswith("127.0.0.1:") for port in SERVICES["front"]["ports"])
    gpus = []
    for name in SERVICES.keys() - {"master"}:
        service, settings = SERVICES[name], settings_of(SERVICES[name]["command"])
        grace_s = 60 * int(service["stop_grace_period"].removesuffix("m"))
        assert grace_s >= settings.drain_timeout_s + UNLOADING_S
        assert service["shm_size"].endswith("gb")
        assert CLUSTER_KEY_VARIABLE in service["environment"]
        gpus += service["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"]
        if settings.runs("dit"):
            (alias,) = service["networks"]["default"]["aliases"]
            assert front.dit_url == (f"{alias}:{settings.grpc_port}",)
    assert len(set(gpus)) == len(gpus)


def test_the_fronts_addresses_lead_to_the_master_and_to_every_dit_pod():
    front, dit = (settings_of(CONTAINERS[name]["args"]) for name in ("front", "dit"))
    assert behind(front.mooncake_master) == ("master", int(CONTAINERS["master"]["args"][1].partition("=")[2]))
    (url,) = front.dit_url
    assert behind(url) == ("dit", dit.grpc_port)
    assert of_kind("Service")[url.partition(":")[0]]["clusterIP"] == "None"
    assert [port["port"] for port in of_kind("Service")["triton-omni"]["ports"]] == [front.openai_port]
    assert behind(f"triton-omni:{front.openai_port}") == ("front", front.openai_port)


@pytest.mark.parametrize("name", ["front", "dit"])
def test_a_server_pod_has_its_probes_its_secrets_its_volumes_and_time_to_drain(name):
    container, pod = CONTAINERS[name], PODS[name]["spec"]
    settings = settings_of(container["args"])
    program, *health = container["readinessProbe"]["exec"]["command"]
    asked = parse(health)
    assert (program, asked["url"]) == ("triton-omni", f"127.0.0.1:{settings.grpc_port}")
    assert asked["name"] == settings.name
    # The kubelet and Prometheus call the pod's address.
    listening = open_in_container(container["args"], has_api_key=bool(settings.openai_port))
    assert listening == {port["containerPort"] for port in container["ports"]}
    assert listening == ({8080, 8002} if name == "front" else {8000, 8001, 8002})
    for probe in (container[kind]["httpGet"] for kind in ("startupProbe", "livenessProbe")):
        served = {settings.http_port: "/v2/health/", settings.metrics_port: "/metrics"}
        assert probe["path"].startswith(served[port_number(name, probe["port"])])
    assert PODS[name]["metadata"]["annotations"]["prometheus.io/port"] == str(settings.metrics_port)

    variables = {variable["name"] for variable in container["env"]}
    assert {CLUSTER_KEY_VARIABLE, *re.findall(r"\$\((\w+)\)", " ".join(container["args"]))} <= variables
    assert (API_KEY_VARIABLE in variables) == bool(settings.openai_port)

    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    claim = mounted["/home/omni/.cache"]["persistentVolumeClaim"]["claimName"]
    assert of_kind("PersistentVolumeClaim")[claim]["accessModes"] == ["ReadWriteMany"]

    pause_s = int(container["lifecycle"]["preStop"]["exec"]["command"][1]) if name == "front" else 0
    assert pod["terminationGracePeriodSeconds"] >= pause_s + settings.drain_timeout_s + UNLOADING_S


@pytest.mark.parametrize("name", ["front", "dit"])
def test_a_rollout_outwaits_the_longest_start(name):
    probe, deployment = CONTAINERS[name]["startupProbe"], of_kind("Deployment")[f"triton-omni-{name}"]
    assert deployment["progressDeadlineSeconds"] > probe["periodSeconds"] * probe["failureThreshold"]


def open_ports(component, pod_labels, namespace=None):
    """What the network policies let a pod reach, from our namespace unless another is named."""

    def admits(peer):
        if selector := peer.get("namespaceSelector"):
            return selector["matchLabels"] == {"kubernetes.io/metadata.name": namespace}
        return namespace is None and peer["podSelector"]["matchLabels"].items() <= pod_labels.items()

    policies = of_kind("NetworkPolicy").values()
    applying = [policy for policy in policies if component in selected(policy["podSelector"]["matchLabels"])]
    rules = [rule for policy in applying for rule in policy["ingress"]] if applying else [{}]
    return {
        port["port"]
        for rule in rules
        if "from" not in rule or any(map(admits, rule["from"]))
        for port in rule.get("ports", [{"port": "any"}])
    }


def test_only_the_deployments_own_pods_reach_the_inner_ports():
    for name in PODS:
        public = {8080} if name == "front" else set()
        assert all("any" in open_ports(name, pod["metadata"]["labels"]) for pod in PODS.values())
        assert open_ports(name, {}) == open_ports(name, {"app": "triton-omni"}, "other") == public
        assert open_ports(name, {}, "monitoring") == public | {8002}
        assert open_ports(name, {"triton-omni-client": "true"}) == (public and {8000, 8001, 8080})


def test_the_autoscaler_can_reach_its_largest_size():
    (autoscaler,) = of_kind("HorizontalPodAutoscaler").values()
    scaled = of_kind("Deployment")[autoscaler["scaleTargetRef"]["name"]]
    assert selected(scaled["selector"]["matchLabels"]) == {"dit"}
    assert "replicas" not in scaled, "every apply would undo the autoscaler's work"
    assert 2 * autoscaler["maxReplicas"] <= settings_of(CONTAINERS["front"]["args"]).max_image_requests


def test_the_documented_pod_monitor_gives_the_autoscaler_its_labels():
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    (monitor,) = [each["spec"] for each in map(yaml.safe_load, blocks) if each.get("kind") == "PodMonitor"]
    assert not of_kind("PodMonitor"), "without the operator, applying the folder would fail"
    (endpoint,) = monitor["podMetricsEndpoints"]
    for name in ("front", "dit"):
        assert name in selected(monitor["selector"]["matchLabels"])
        assert port_number(name, endpoint["port"]) == settings_of(CONTAINERS[name]["args"]).metrics_port
    assert AUTOSCALED["selector"]["matchLabels"].keys() - {"stage"} == set(monitor["podTargetLabels"])


def test_every_gpu_server_with_an_ar_stage_chooses_its_engine():
    assert "TRITON_OMNI_AR_ENGINE=auto" in (DOCKER / "Dockerfile.gpu").read_text()
    assert settings_of(CONTAINERS["front"]["args"]).ar_engine == "auto"
    for file in ("compose.yaml", "compose.split.yaml"):
        assert re.findall(r"--ar-engine=(\S+)", (DOCKER / file).read_text()) == ["${AR_ENGINE:-auto}"]
