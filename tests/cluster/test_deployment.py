"""A Mooncake master, two DiT servers and two fronts that share them, each on a host of its own.

`front` has the AR stage, and finds the DiT servers by one name. `thin` has no stage, both stores and the span
cache. `single` is a whole server with both stores, whose Triton ports are open beside an API key. Each test
leaves the cluster whole, but for the last.
"""

import itertools
import re
import signal
import sys
from contextlib import ExitStack

import pytest

from tests.cluster.hosts import ENVIRONMENT, KEY, MODEL, HostedServer, Load
from tests.support import reference
from tests.support.calls import Call
from tests.support.namespaces import Master, Network
from tests.support.server import Server, wait_until
from tests.support.trtllm_stand_in.environment import WRONG_LAYOUT, with_stand_in
from triton_omni.api.errors import RequestError

_CHEAP = ("negative_prompt", "long_prompt", "describe", "transfer_special_token_continue")
REQUESTS = {name: reference.request(name) for name in (*_CHEAP, *reference.SAMPLE, *reference.TRANSFER_CASES)}
REQUESTS["interleaved"] = reference.request("interleaved_from_text")
PICTURE = {"text_input": "a cat", "seed": 1, "width": 16, "height": 16, "num_inference_steps": 3}
SLOW = {**PICTURE, "num_inference_steps": 150}
LIGHT = {"picture": PICTURE, **{name: REQUESTS[name] for name in _CHEAP}}
BOTH_STORES = ("--kv-store", "shm", "--kv-store", "mooncake")
DISPLACED = 'jobs_displaced_total{stage="dit"}'
LOADS = 'kv_transfers_total{direction="load"}'


class Cluster:
    def __init__(self, network, hosts_file):
        self.master = master = Master(network.host("master"))
        dit_hosts, front_host = [network.host(f"dit-{n}") for n in (1, 2)], network.host("front")
        self._hosts_file, self.spare_host = hosts_file, network.host("spare")
        self.name_as_dit(*dit_hosts)
        front_host.run("mount", "--bind", hosts_file, "/etc/hosts")

        self.front = HostedServer(front_host, master, "--dit-url", "dit:8001", "--span-cache-bytes", 0)
        self.ar = HostedServer(network.host("ar"), master, "--stages", "ar", *BOTH_STORES)
        urls = [f"--ar-url={self.ar.grpc}", *(f"--dit-url={host.address}:8001" for host in dit_hosts)]
        self.thin = HostedServer(network.host("thin"), master, *urls, *BOTH_STORES)
        single = network.host("single")
        keyed = "--openai-port=8080", "--api-key=unused", f"--triton-host={single.address}"
        self.single = HostedServer(single, master, *BOTH_STORES, *keyed, "--span-cache-bytes", 0)
        self.dits = [HostedServer(host, master, "--stages", "dit") for host in dit_hosts]

    @property
    def servers(self):
        return [self.front, self.thin, self.single, self.ar, *self.dits]

    def name_as_dit(self, *hosts):
        self._hosts_file.write_text("".join(f"{host.address} dit\n" for host in hosts))

    def wait_until_whole(self):
        for server in self.servers:
            server.wait_until_started()
        for front in (self.front, self.thin):
            front.wait_for_replicas(2)
            wait_until(lambda front=front: not front.sickness())

    def assert_nothing_is_held(self):
        """Before `thin` has had a request, as it keeps spans."""
        for server in self.servers:
            if server.process.poll() is None:
                server.wait_until_idle()
        self.master.wait_until_empty()

    def slow_pictures(self, count=2):
        """On an idle cluster, each DiT server gets its share. They outlast the start of a `Load`."""
        calls = [self.front.call(SLOW) for _ in range(count)]
        wait_until(
            lambda: sum("step" in call.events for call in calls) >= len(self.dits), 60, "a step on each"
        )
        return calls


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with Network() as network, ExitStack() as cleanup:
        cluster = Cluster(network, tmp_path_factory.mktemp("names") / "hosts")
        cleanup.callback(lambda: [server.process.kill() for server in cluster.servers])
        with Server(*MODEL, "--span-cache-bytes", 0, env=ENVIRONMENT) as one_host:
            requests = {**REQUESTS, "slow": SLOW, "picture": PICTURE}
            alone = {name: Call(one_host, "sse", inputs) for name, inputs in requests.items()}
            cluster.wait_until_whole()
            cluster.reference_calls = {name: cluster.front.call(inputs) for name, inputs in REQUESTS.items()}
            cluster.expected = {name: call.result(600) for name, call in alone.items()}
        yield cluster


@pytest.fixture
def cluster(started):
    started.wait_until_whole()
    return started


def failures(load, cluster):
    """The named errors. Every other ending must be the right bytes, and all must be in time."""
    errors = []
    for name, outcome, seconds in load.outcomes:
        assert seconds < load.DEADLINE_S + 2, name
        if isinstance(outcome, RequestError):
            errors.append(str(outcome))
        else:
            assert outcome == cluster.expected[name], name
    return errors


def assert_slow_pictures_are_whole(calls, cluster):
    for call in calls:
        assert call.result() == cluster.expected["slow"]
        assert call.events.count("step") == SLOW["num_inference_steps"] - 1  # none is told twice


def test_reference_cases_are_byte_identical_to_one_hosts(cluster):
    for name, call in cluster.reference_calls.items():  # sent while one host was computing its answers
        assert call.result() == cluster.expected[name], name
    assert all(dit.metrics()[LOADS] > 0 for dit in cluster.dits)
    cluster.assert_nothing_is_held()


def test_stages_on_different_hosts_check_each_other(cluster):
    for front, dit in itertools.product((cluster.front, cluster.thin), cluster.dits):
        assert f"passed its self-check with {dit.grpc}" in front.log


INQUIRY = """
import sys
from safetensors.numpy import load, save
from triton_omni.client.endpoint import Endpoint
from triton_omni.client.over_grpc import GrpcTransport
from triton_omni.rpc import wire

def ask(address, stage, message, expected=None):
    transport = GrpcTransport(Endpoint(address))
    return wire.read_reply(transport.call(f"bagel_{stage}", wire.encode(message), 8), expected)

ar, dit, front, key = sys.argv[1:]
findings = ask(ar, "ar", wire.ShowFindings(key), wire.Findings)
tensors = load(findings.tensors)
wrong = wire.Findings(findings.subject, save({**tensors, "sequel": tensors["sequel"] * 1.1}))
for address, stage, message in [
    (dit, "dit", wire.Compare(key, wrong, "trtllm")),
    (dit, "dit", wire.Hello("", "stranger", {})),
    (dit, "dit", wire.Poll("another-key", "", 0)),
    (dit, "ar", wire.Hello(key, "lost", {})),
    (front, "ar", wire.Hello(key, "lost", {})),
]:
    try:
        print("accepted:", ask(address, stage, message, float | None))
    except Exception as error:
        print(error)
"""


def test_a_wrong_engine_key_or_address_is_refused_by_name(cluster):
    addresses = cluster.ar.grpc, cluster.dits[0].grpc, cluster.front.grpc
    engine, no_key, other_key, no_stage, front = cluster.thin.host.run(
        sys.executable, "-c", INQUIRY, *addresses, KEY
    ).splitlines()
    assert "the trtllm AR engine failed its self-check: layer 0's keys after a loaded prefix" in engine
    assert no_key == other_key == "invalid_argument: cluster_key is not the same on both hosts"
    assert no_stage.endswith("is not loaded: it has another name, does not run that stage, or is stopping")
    assert "start it with --stages ar" in front


def test_auto_falls_back_when_its_engine_disagrees_with_another_hosts_stage(cluster, tmp_path):
    flags = "--ar-engine=auto", f"--dit-url={cluster.dits[0].grpc}", "--span-cache-bytes=0"
    stand_in = with_stand_in(tmp_path, WRONG_LAYOUT)
    with HostedServer(cluster.spare_host, cluster.master, *flags, wrapper=stand_in) as front:
        wait_until(lambda: front.log.count("ready on") == 2, 120, "a second start")
        assert re.search("auto takes pytorch, as .* trtllm AR engine failed its self-check", front.log)
        front.wait_for_replicas(1)
        assert front.call(PICTURE).result() == cluster.expected["picture"]


def test_the_key_is_in_no_log_command_line_or_file(cluster):
    for server in (cluster.front, cluster.dits[0]):
        stub = server.stub("bagel_coordinator")
        configs = [path.read_text() for path in server.host.shm.glob("*/models/*/config.pbtxt")]
        assert configs
        assert KEY not in "".join([server.log, *configs, *stub.cmdline(), *stub.parent().cmdline()])


def test_a_late_loser_is_counted_warned_of_once_and_harms_no_later_request(cluster):
    """With the master stopped, every copy through Mooncake ends long after its request."""
    single, stale = cluster.single, "stale_completions_total"
    wait_until(lambda: cluster.master.metrics()["master_key_count"] == 0)
    before = single.metrics()
    cluster.master.process.send_signal(signal.SIGSTOP)
    try:
        assert single.call(PICTURE).result() == cluster.expected["picture"]
        during = single.metrics()
    finally:
        cluster.master.process.send_signal(signal.SIGCONT)
    loads, saves = (during[name] - before[name] for name in (LOADS, LOADS.replace("load", "save")))
    assert min(loads, saves) > 0
    wait_until(lambda: single.metrics()[stale] >= before[stale] + loads + saves, what="every late completion")
    for name, inputs in LIGHT.items():
        assert single.call(inputs).result() == cluster.expected[name], name
    assert single.log.count("ignored a late completion") == 3  # the coordinator's and each stage's
    cluster.assert_nothing_is_held()


def test_a_killed_dit_server_fails_no_request_and_is_used_again_when_it_returns(cluster):
    victim, displaced = cluster.dits[0], cluster.front.metrics()[DISPLACED]
    slow = cluster.slow_pictures()
    with Load(cluster.front, LIGHT) as load:
        victim.process.kill()
        victim.process.wait()
        cluster.dits[0] = victim.again()
        cluster.front.wait_for_replicas(1)
        assert cluster.front.sickness() is None
        assert_slow_pictures_are_whole(slow, cluster)
    assert failures(load, cluster) == []
    assert cluster.front.metrics()[DISPLACED] > displaced

    cluster.wait_until_whole()
    for _ in range(2):
        assert cluster.front.call(PICTURE).result() == cluster.expected["picture"]
    assert cluster.dits[0].metrics()[LOADS] > 0
    assert len(list(victim.host.shm.glob("triton-omni-*/"))) == 1  # the killed server's folder is gone
    cluster.assert_nothing_is_held()


def test_a_cut_link_fails_no_request_and_its_replica_returns(cluster):
    victim, displaced = cluster.dits[1], cluster.front.metrics()[DISPLACED]
    slow = cluster.slow_pictures()
    with Load(cluster.front, LIGHT) as load:
        victim.host.cut()
        try:
            cluster.front.wait_for_replicas(1, 15)
        finally:
            victim.host.restore()
        assert_slow_pictures_are_whole(slow, cluster)
        cluster.front.wait_for_replicas(2)
        load.wait_for_more()
    assert failures(load, cluster) == []
    assert cluster.front.metrics()[DISPLACED] > displaced
    cluster.assert_nothing_is_held()


def test_a_replica_that_cannot_reach_the_store_is_left_out_until_it_can(cluster):
    victim, route = cluster.dits[0], ("blackhole", cluster.master.host.address)
    victim.host.run("ip", "route", "add", *route)
    try:
        calls = [cluster.front.call(PICTURE) for _ in range(4)]
        assert "the KV store failed" in victim.sickness()
        assert [call.result() for call in calls] == [cluster.expected["picture"]] * 4
        cluster.front.wait_for_replicas(1)
    finally:
        victim.host.run("ip", "route", "delete", *route)
    cluster.wait_until_whole()
    cluster.assert_nothing_is_held()


def test_a_name_gives_the_replicas_that_it_has_now_and_the_backlog_shows_the_need(cluster):
    first, second = cluster.dits
    displaced = cluster.front.metrics()[DISPLACED]
    slow = cluster.slow_pictures(4)
    wait_until(lambda: cluster.front.metrics()['requests_waiting{stage="dit"}'] == 2)
    cluster.name_as_dit(first.host)
    try:
        cluster.front.wait_for_replicas(1)
        loads = second.metrics()[LOADS]
        for _ in range(2):
            assert cluster.front.call(PICTURE).result() == cluster.expected["picture"]
        assert_slow_pictures_are_whole(slow, cluster)
        assert (second.metrics()[LOADS], cluster.front.metrics()[DISPLACED]) == (loads, displaced)
    finally:
        cluster.name_as_dit(first.host, second.host)


def test_a_restart_of_the_master_gives_right_bytes_or_named_errors(cluster):
    with Load(cluster.front, LIGHT) as load:
        cluster.master.restart()
        load.wait_for_more()
        cluster.wait_until_whole()
        load.wait_for_more()
    assert [error for error in failures(load, cluster) if not re.match("stage_failed: .*KV", error)] == []
    assert cluster.front.call(LIGHT["describe"]).result() == cluster.expected["describe"]
    cluster.assert_nothing_is_held()


def test_a_front_without_stages_gives_the_same_bytes_beside_another_front(cluster):
    with Load(cluster.front, LIGHT) as load:
        for name, inputs in LIGHT.items():
            assert cluster.thin.call(inputs).result() == cluster.expected[name], name
    assert failures(load, cluster) == []
    cluster.front.wait_until_idle()


def test_spans_that_were_cached_before_a_restart_of_the_master_fail_no_request(cluster):
    scoped = {**LIGHT["long_prompt"], "user": "ann"}
    for _ in range(2):
        (call := cluster.thin.call(scoped)).result()
    assert call.info["cached_tokens"] > 0
    cluster.master.restart()
    cluster.wait_until_whole()
    for _ in range(2):
        assert cluster.thin.call(scoped).result() == cluster.expected["long_prompt"]
    assert "runs again without the span cache" in cluster.thin.log


def test_servers_drain_and_one_that_returns_changed_is_refused(cluster, small_checkpoint):
    front, (leaving, last) = cluster.front, cluster.dits
    slow = cluster.slow_pictures()
    with Load(front, LIGHT) as load:
        leaving.process.terminate()
        front.wait_for_replicas(1)
        assert_slow_pictures_are_whole(slow, cluster)
        assert leaving.process.wait(60) == 0
    assert failures(load, cluster) == []
    assert f"{leaving.grpc} is left out: it is shutting down" in front.log
    assert [
        call.info["request_id"] for call in slow if f"{call.info['request_id']} runs a" in front.log
    ] == []
    assert list(leaving.host.shm.iterdir()) == []

    cluster.dits[0] = changed = leaving.again("--model", small_checkpoint, "--dtype", "bfloat16")
    for server in (last, cluster.ar, cluster.single):
        server.process.terminate()
    wait_until(lambda: "ar: no replica takes work" in (cluster.thin.sickness() or ""))
    cluster.thin.process.terminate()
    changed.wait_until_started()
    difference = (
        r"they differ in weights \(.*\) and dtype \('bfloat16' on the stage, 'float32' on the front\)"
    )
    wait_until(lambda: re.search(difference, front.sickness() or ""))
    assert re.match(
        f"stage_failed: dit: no replica takes work: .*{difference}", str(front.call(PICTURE).error())
    )
    assert re.search(f"refused a front: {difference}", changed.log)
    assert front.call({"text_input": "hi", "modality": "text", "max_tokens": 2}).error() is None

    for server in (front, changed):
        server.process.terminate()
    for server in cluster.servers:
        assert server.process.wait(60) == 0
        assert list(server.host.shm.iterdir()) == []
        assert "Signal (11)" not in server.log
    cluster.master.wait_until_empty()
