"""Triton's own API for loading and unloading models, under a plain `tritonserver` and under `serve`."""

import base64
import json
import re
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
from click.testing import CliRunner

from tests.support import routes
from tests.support.edited_weights import negate_unsampled
from tests.support.install import ROOT
from tests.support.model_control import ModelControl
from tests.support.server import PlainTriton, Server, render, wait_until
from triton_omni import Client, Pipeline, StageFailed
from triton_omni.bagel import demo
from triton_omni.cli.server import health

EXPLICIT = "--model-control-mode=explicit"
REQUEST = {"text_input": "a cat", "seed": 1, "num_inference_steps": 3, "width": 64, "height": 64}
SAVES = 'kv_transfers_total{direction="save"}'
SLOW_POLLS = "from triton_omni.rpc import server\nserver.POLL_WAIT_S = 2\n"
A_LATER_PROTOCOL = """
import msgspec
from triton_omni.rpc import wire

wire.PROTOCOL += 1
wire.Submit = msgspec.defstruct("Submit", [("new", int)], bases=(wire.Message,), frozen=True)
wire.WorkerCall = wire.Submit | wire.Abort | wire.Poll
"""


def settings(model):
    return "--model", model, "--dtype", "float32"


def start(scratch, model, *flags):
    server = PlainTriton.rendered(scratch, *settings(model), triton_flags=[EXPLICIT, *flags])
    server.models = scratch / "models"
    return server


def outcome(generate):
    result = generate(**REQUEST)
    return result.image_bytes, result.info["fingerprint"]


def through_the_ensemble(server):
    answer = routes.generate(server, REQUEST | {"user": "a"})[1]
    return base64.b64decode(answer["image"]), json.loads(answer["info"])["fingerprint"]


def documented_unloads():
    page = (ROOT / "docs/operations.md").read_text()
    (words,) = re.findall(r"for model in (.*); do\n.*/unload", page)
    return subprocess.check_output(["bash", "-c", f"echo {words}"], text=True).split()


def models_processes(server):
    return psutil.Process(server.process.pid).children()


@pytest.fixture(scope="module")
def outcomes(small_checkpoint):
    """By model."""
    found = {}
    for model in small_checkpoint, demo.CHECKPOINT:
        with Pipeline(model, dtype="float32") as pipeline:
            found[model] = outcome(pipeline.generate)
    return found


@pytest.fixture(scope="module")
def plain(tmp_path_factory, small_checkpoint):
    """The tests take it from nothing loaded through two roll-outs, in order."""
    with start(tmp_path_factory.mktemp("plain"), small_checkpoint) as server:
        yield server, ModelControl(server), Client(server.grpc)
        assert server.stop() == 0, server.log


def test_a_model_is_not_ready_before_those_that_it_calls(plain, outcomes, small_checkpoint):
    server, control, client = plain
    assert "load bagel_ar and bagel_dit first" in control.try_to_load("bagel")
    assert "load bagel_coordinator first" in control.try_to_load("bagel_stream")
    assert not control.ready() & {"bagel", "bagel_stream"}
    control.load("bagel_ar", "bagel_dit", "bagel")
    assert through_the_ensemble(server) == outcomes[small_checkpoint]
    with pytest.raises(StageFailed, match="bagel_stream is not loaded"):
        client.check_health()
    control.load("bagel_stream")
    client.check_health()
    assert outcome(client.generate) == outcomes[small_checkpoint]


def test_loading_changes_no_file_so_triton_has_no_cause_to_load_again(plain):
    """In poll mode it would, at once, with two copies of the weights in memory."""
    server, control, _ = plain
    before = set(models_processes(server))
    control.load("bagel_ar", "bagel_dit", "bagel", "bagel_stream")
    assert set(models_processes(server)) == before


def test_models_that_disagree_answer_nothing_until_all_are_loaded_again(plain, outcomes):
    server, control, client = plain
    assert "replaced the models named bagel" in render(server.models, *settings(demo.CHECKPOINT)).stderr
    for model, stale in ("bagel", "ar"), ("bagel_ar", "dit"):
        control.load(model)
        for call in client.check_health, lambda: outcome(client.generate):
            with pytest.raises(StageFailed, match=f"{stale}: they differ in weights"):
                call()
    control.load("bagel_dit")
    assert outcome(client.generate) == outcomes[demo.CHECKPOINT]
    control.load("bagel_stream")
    assert outcome(client.generate) == through_the_ensemble(server) == outcomes[demo.CHECKPOINT]
    client.check_health()
    wait_until(lambda: len(models_processes(server)) == 6, what="the end of the models that were replaced")


@pytest.mark.parametrize("what", ["dtype", "protocol"])
def test_a_stage_of_another_dtype_or_protocol_is_named(plain, what):
    server, control, client = plain
    config, script = (server.models / "bagel_dit" / name for name in ("config.pbtxt", "1/model.py"))
    if what == "dtype":
        config.write_text(config.read_text().replace('"float32"', '"bfloat16"'))
    else:
        script.write_text(A_LATER_PROTOCOL + script.read_text())
    control.load("bagel_dit")
    for call in client.check_health, lambda: outcome(client.generate):
        with pytest.raises(StageFailed, match=f"dit: they differ in {what}"):
            call()
    render(server.models, *settings(demo.CHECKPOINT))


def test_an_unloaded_stage_is_named_and_takes_no_series_with_it(plain, outcomes):
    """Both stages write these series. Triton would free them under the one that stays."""
    server, control, client = plain
    saves = server.metrics()[SAVES]
    control.unload("bagel_dit")
    for call in client.check_health, lambda: outcome(client.generate):
        with pytest.raises(StageFailed, match="dit: the model bagel_dit is not loaded"):
            call()
    assert server.metrics()[SAVES] >= saves
    control.load("bagel_dit")
    assert outcome(client.generate) == outcomes[demo.CHECKPOINT]


def test_a_coordinator_that_was_replaced_leaves_its_successors_gauges(plain):
    server, control, _ = plain
    old = server.stub("bagel_coordinator")
    (server.models / "bagel_coordinator/1/model.py").touch()
    control.load("bagel_coordinator")
    through_the_ensemble(server)  # within the second for which Triton keeps the old one
    cached = server.metrics()["span_cache_bytes"]
    wait_until(lambda: not old.is_running(), what="the end of the model that was replaced")
    assert server.metrics()["span_cache_bytes"] == cached > 0


def test_after_an_edit_of_a_few_rows_no_cached_span_or_self_check_is_of_the_old_weights(
    plain, small_checkpoint, tmp_path
):
    server, control, client = plain
    model, scoped = shutil.copytree(small_checkpoint, tmp_path / "model"), partial(client.generate, user="a")
    render(server.models, *settings(model))
    control.load("bagel_ar", "bagel_dit", "bagel")
    old, checks = outcome(scoped), server.log.count("passed its self-check")
    with Pipeline(negate_unsampled(model), dtype="float32") as pipeline:
        new = outcome(pipeline.generate)
    assert new[0] != old[0]
    for stage, checked in ("bagel_ar", 0), ("bagel_dit", 1):
        (server.models / stage / "1/model.py").touch()
        control.load(stage)
        assert server.log.count("passed its self-check") == checks + checked
        with pytest.raises(StageFailed, match="they differ in weights"):
            outcome(scoped)
    (server.models / "bagel_coordinator/1/model.py").touch()
    control.load("bagel_coordinator")
    assert outcome(scoped) == new
    render(server.models, *settings(demo.CHECKPOINT))
    control.load("bagel_ar", "bagel_dit", "bagel")


def test_a_model_may_be_unloaded_during_a_slow_call(plain, outcomes):
    """Triton stops serving a model's calls the moment that this one ends, and one more would crash it."""
    server, control, client = plain
    script = server.models / "bagel_coordinator/1/model.py"
    script.write_text(SLOW_POLLS + script.read_text())
    control.load("bagel_coordinator")
    outcome(client.generate)
    time.sleep(0.2)  # for the next poll to begin
    control.unload("bagel_stream")
    control.load("bagel_stream")
    assert outcome(client.generate) == outcomes[demo.CHECKPOINT]


def test_new_weights_roll_out_under_another_name_and_no_request_fails(plain, outcomes, small_checkpoint):
    server, control, old = plain
    assert not render(server.models, *settings(small_checkpoint), "--name", "next").stderr
    new, switched = Client(server.grpc, name="next"), threading.Event()

    def keep_asking():
        while not switched.is_set():
            assert outcome(old.generate) == outcomes[demo.CHECKPOINT]

    with ThreadPoolExecutor(1) as pool:
        traffic = pool.submit(keep_asking)
        try:
            control.load("next_ar", "next_dit", "next", "next_stream")
            assert CliRunner().invoke(health, ["--url", server.http, "--name", "next"]).output == "ok\n"
            assert outcome(new.generate) == outcomes[small_checkpoint]
        finally:
            switched.set()
        traffic.result()
    control.unload(*documented_unloads())
    assert {model.partition("_")[0] for model in control.ready()} == {"next"}
    assert len(models_processes(server)) == 6
    new.check_health()
    assert outcome(new.generate) == outcomes[small_checkpoint]
    assert server.metrics()['requests_total{deployment="next",modality="image",outcome="success"}'] == 2


def test_a_server_that_is_told_to_load_only_the_ensemble_names_the_rest(tmp_path, small_checkpoint):
    server = start(tmp_path, small_checkpoint, "--load-model=bagel")
    try:
        assert server.process.wait(100) != 0
    finally:
        server.stop()
    assert "load bagel_ar and bagel_dit too, with --load-model" in server.log


def test_under_serve_an_unload_is_no_death_but_a_later_death_is(outcomes, small_checkpoint):
    flags = "--model", small_checkpoint, "--dtype", "float32", "--share-weights"
    with Server(*flags, "--", EXPLICIT, "--load-model=*") as server:
        control, triton = ModelControl(server), server.stub("bagel_dit").parent()
        assert outcome(server.client.generate) == outcomes[small_checkpoint]
        control.unload("bagel", "bagel_coordinator", "bagel_preprocess", "bagel_postprocess")
        control.load("bagel")
        assert outcome(server.client.generate) == outcomes[small_checkpoint]
        control.unload("bagel_ar")
        time.sleep(11)  # after which a stage that is silent counts as dead
        control.load("bagel_ar")
        assert outcome(server.client.generate) == outcomes[small_checkpoint]
        assert triton.is_running()
        assert "has died" not in server.log
        server.stub("bagel_preprocess").kill()
        wait_until(lambda: "preprocess has died" in server.log)
