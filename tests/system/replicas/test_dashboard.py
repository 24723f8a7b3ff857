"""The dashboard's and the autoscaler's queries, against what a real server exposes."""

import json
import re

import pytest

from tests.support.server import wait_until
from tests.support.workload import PICTURE
from tests.unit.deployment.test_split_files import AUTOSCALED, DOCKER, PODS

DASHBOARD = json.loads((DOCKER / "grafana-dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
PREFIX = "triton_omni_"


@pytest.fixture(scope="module")
def exposed(server):
    """Each metric's labels and their values. Only a server with replicas has them all."""
    server.client.generate(**PICTURE)  # a histogram exists from its first observation
    wait_until(lambda: "openai_errors_total" in server.metrics_page())
    metrics = {}
    for line in server.metrics():
        labels = metrics.setdefault(PREFIX + line.partition("{")[0], {})
        for label, value in re.findall(r'(\w+)="([^"]*)"', line):
            labels.setdefault(label, set()).add(value)
    return metrics


def test_every_query_uses_metrics_and_labels_that_exist(exposed):
    for target in TARGETS:
        query = target["expr"]
        selectors = re.findall(r"(\w+)\{([^}]*)\}", query)
        assert len(selectors) == query.count(PREFIX) > 0, query
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \(([^)]*)\)", query))))
        assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) <= grouped, query
        for name, matchers in selectors:
            assert grouped <= exposed[name].keys(), query
            assert (f"rate({name}" in query) == name.endswith(("_total", "_bucket", "_sum", "_count")), query
            job, *own = matchers.split(",")
            assert job == 'job=~"$job"'  # Prometheus adds that label
            for label, value in (re.fullmatch(r'(\w+)!?="(.*)"', matcher).groups() for matcher in own):
                assert value in exposed[name][label], query
    assert re.search(rf"{PREFIX}\w+", json.dumps(DASHBOARD["templating"]))[0] in exposed


def test_every_metric_is_on_the_dashboard(exposed):
    assert set(re.findall(rf"{PREFIX}\w+", json.dumps(TARGETS))) == exposed.keys()


def test_the_autoscaler_watches_a_series_that_exists(exposed):
    labels = {**exposed[AUTOSCALED["name"]], **{k: {v} for k, v in PODS["dit"]["metadata"]["labels"].items()}}
    assert all(value in labels[label] for label, value in AUTOSCALED["selector"]["matchLabels"].items())
