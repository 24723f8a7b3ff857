"""Measures the network traffic in docs/scaling.md: `python -m tests.cluster.transfers`.

It plans each kind of request for BAGEL-7B's sizes, and makes the copies that its jobs would make, through
real Mooncake: the coordinator's and the AR stage's on one test host, the DiT stage's on another. There is one
DiT replica, and its own spans are resident.
"""

import json
import math
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from tests.support.namespaces import Master, Network
from triton_omni.api.images import Size
from triton_omni.api.request import parse_request
from triton_omni.bagel import demo
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.coordinator.plan import Thought
from triton_omni.coordinator.planner import Planner
from triton_omni.coordinator.span_tree import ImageSpan, SpanTree, TextSpan
from triton_omni.dit.guidance import branches_at, schedule
from triton_omni.jobs.ticket import Blob
from triton_omni.kv.opening import open_store
from triton_omni.runtime.metrics import Metrics
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.settings import parse_settings
from triton_omni.tools.bench.models import BAGEL_7B

CONFIG = BAGEL_7B.transformer
TOKEN_BYTES = 2 * math.prod(CONFIG.kv_shape(1))
TEXT_TOKENS, DECODED_TOKENS, SOURCE, ROUNDS = 64, 256, Size(1024, 1024), 5
KINDS = {
    "Text to image": ({}, []),
    "Text to image, with `think`": ({"think": True}, []),
    "Edit": ({}, [SOURCE]),
    "Edit, with `think`": ({"think": True}, [SOURCE]),
    "Question on an image": ({"modality": "text"}, [SOURCE]),
    "Chat": ({"modality": "text"}, []),
}

# The calculation's assumptions.
FLOPS, MEMORY_BYTES_PER_S, UPLOAD_BYTES_PER_S, DECODE_BATCH, AR_LOAD = 500e12, 2.5e12, 20e9, 16, 0.5
MIX = dict.fromkeys(KINDS, 1)

_PROJECTIONS = 2 * CONFIG.width * (CONFIG.heads + CONFIG.kv_heads) * CONFIG.head_size
EXPERT_WEIGHTS = CONFIG.layers * (_PROJECTIONS + 3 * CONFIG.width * CONFIG.mlp_width)


class EqualTexts(Tokenizer):
    """BAGEL-7B's own tokenizer is not bundled, so every text, the think prompt too, has one length."""

    def encode(self, text):
        return [len(text)] * (TEXT_TOKENS - 2)

    def encode_with_markers(self, text):
        return [0]


@dataclass(frozen=True)
class Job:
    stage: str
    reads: tuple
    write: tuple | None  # a name and its bytes
    gpu_s: float = 0.0


def pass_s(tokens, context):
    return tokens * (2 * EXPERT_WEIGHTS + 4 * CONFIG.layers * CONFIG.width * context) / FLOPS


def decode_s(context):
    weight_bytes = 2 * (EXPERT_WEIGHTS + CONFIG.vocabulary * CONFIG.width)
    return DECODED_TOKENS * (weight_bytes / DECODE_BATCH + context * TOKEN_BYTES) / MEMORY_BYTES_PER_S


def jobs_of(inputs, sources):
    planner = Planner(BAGEL_7B, EqualTexts(Checkpoint(demo.CHECKPOINT)), CONFIG.context, "the context")
    plan = planner.plan(parse_request({"text_input": "", "max_tokens": DECODED_TOKENS, **inputs}), sources)
    tree, thought = SpanTree(plan.branches), None
    if Thought(0) in plan.first_round.actions:
        thought = tree.extend("gen", TextSpan((0,) * plan.max_tokens, "thought"))
        tree.extend("gen", TextSpan((0, 0), "thought"))
    tokens = [span.tokens for span in tree.spans]
    paths = {None: ()}

    def length(path):
        return sum(tokens[span] for span in path)

    def texts(path):
        return tuple(span for span in path if not isinstance(tree.spans[span], ImageSpan))

    def upload_s(path):
        return length(path) * TOKEN_BYTES / UPLOAD_BYTES_PER_S

    for index, (span, parent) in enumerate(zip(tree.spans, tree.parents, strict=True)):
        prefix, paths[index] = paths[parent], (*paths[parent], index)
        kv, context = (index, tokens[index] * TOKEN_BYTES), length(paths[index])
        gpu_s = decode_s(context) if index == thought else pass_s(tokens[index], context)
        if isinstance(span, ImageSpan):
            yield Job("coordinator", (), (f"pixels {index}", 3 * math.prod(span.size)))
            yield Job("dit", (*texts(prefix), f"pixels {index}"), kv, gpu_s + upload_s(texts(prefix)))
        else:
            yield Job("ar", prefix, kv, gpu_s + upload_s(prefix))

    if (drawing := plan.drawing) is None:
        gen = tree.branches["gen"]
        context = length(gen) + TEXT_TOKENS
        yield Job("ar", gen, None, upload_s(gen) + pass_s(TEXT_TOKENS, context) + decode_s(context))
        return
    patches, gpu_s = drawing.size.patches(BAGEL_7B.latent_stride) + 2, 0.0
    for moment in schedule(plan.request.num_inference_steps, plan.request.timestep_shift)[:-1]:
        distinct = {tuple(tree.branches[name]) for name in branches_at(moment, drawing.guidance)}
        gpu_s += sum(pass_s(patches, patches + length(path)) for path in distinct)
    picture = "picture", sum(plan.output_sizes(drawing).values())
    yield Job("dit", texts(range(len(tree.spans))), picture, gpu_s)
    yield Job("coordinator", ("picture",), None)


def handle(master, role):
    """One process of a deployment. Each line of its input is a call of the store's."""
    settings = parse_settings({"mooncake_master": master})
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(closing(RunFolder())).path
        store = cleanup.enter_context(
            closing(open_store(settings, folder, Metrics(), 1 << 30 if role == "coordinator" else None))
        )
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            if method == "put":
                arguments[1] = np.full(arguments[1], 7, np.uint8).data
            elif method == "get":
                arguments[0] = Blob(**arguments[0])
            began = time.perf_counter()
            result = getattr(store, method)(*arguments)
            seconds = time.perf_counter() - began
            print(json.dumps([seconds, None if method == "get" else msgspec.to_builtins(result)]), flush=True)


def measure(jobs, processes, dit_host):
    """Bytes and seconds by stage, and the bytes that the DiT host's interface counted."""

    def call(stage, *message):
        print(json.dumps(message), file=processes[stage].stdin, flush=True)
        seconds, result = json.loads(processes[stage].stdout.readline())
        totals[f"{stage} s"] += seconds
        return result

    def wire_bytes():
        lines = Path(f"/proc/{dit_host.pid}/net/dev").read_text().splitlines()
        (fields,) = (line.split() for line in lines if "eth0:" in line)
        return int(fields[1]) + int(fields[9])

    totals, blobs, before = Counter(), {}, wire_bytes()
    for job in jobs:
        for name in job.reads:
            call(job.stage, "get", blobs[name])
            totals["loaded"] += blobs[name]["size"]
        if job.write:
            name, size = job.write
            blobs[name] = call(job.stage, "put", call("coordinator", "open_key"), size)
            totals["saved"] += size
    totals["wire"] = wire_bytes() - before
    for blob in blobs.values():
        call("coordinator", "release", blob["key"])
    return totals


def measure_all(plans):
    with Network() as network:
        master, front, dit = Master(network.host("master")), network.host("front"), network.host("dit")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes = {
            role: host.start(sys.executable, "-m", __spec__.name, master.address, role, **pipes)
            for role, host in {"coordinator": front, "ar": front, "dit": dit}.items()
        }
        medians = {}
        for kind, jobs in plans.items():
            rounds = []
            for _ in range(ROUNDS):
                rounds.append(measure(jobs, processes, dit))
                master.wait_until_empty()
            medians[kind] = Counter({name: statistics.median(r[name] for r in rounds) for name in rounds[0]})
        return medians


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()


def report(plans, measured):
    table(
        ["Request", "Saved, MB", "Loaded, MB", "On the DiT host's link, MB", "DiT host, ms", "Front, ms"],
        [
            [kind, *(f"{m[name] / 1e6:,.1f}" for name in ("saved", "loaded", "wire"))]
            + [f"{1000 * seconds:,.0f}" for seconds in (m["dit s"], m["ar s"] + m["coordinator s"])]
            for kind, m in measured.items()
        ],
    )
    gpu_s = {
        kind: [sum(job.gpu_s for job in jobs if job.stage == stage) for stage in ("ar", "dit")]
        for kind, jobs in plans.items()
    }
    gbits = {kind: dit and 8e-9 * measured[kind]["wire"] / dit for kind, (_, dit) in gpu_s.items()}
    table(
        ["Request", "AR, GPU seconds", "DiT, GPU seconds", "DiT GPUs for one AR GPU", "Gbit/s for a DiT GPU"],
        [
            [kind, f"{ar:.3f}", f"{dit:.2f}", f"{AR_LOAD * dit / ar:,.1f}", f"{gbits[kind]:.3f}"]
            for kind, (ar, dit) in gpu_s.items()
        ],
    )
    rows = []
    for traffic, mix in {"Equal shares of all six": MIX, "Only edits": {"Edit": 1}}.items():
        ar, dit = (sum(share * gpu_s[kind][side] for kind, share in mix.items()) for side in (0, 1))
        wire = sum(share * measured[kind]["wire"] for kind, share in mix.items())
        for gpus in (8, 64, 512):
            ar_gpus = math.ceil(gpus * ar / (ar + AR_LOAD * dit))
            rounds_per_s = (gpus - ar_gpus) / dit
            rate, gbit = rounds_per_s * sum(mix.values()), 8e-9 * wire * rounds_per_s
            figures = f"{rate:.1f}", f"{gbit:.1f}", f"{gbit / ar_gpus:.1f}"
            rows.append([traffic, gpus, f"{ar_gpus} : {gpus - ar_gpus}", *figures])
    table(["Traffic", "GPUs", "AR : DiT", "Requests a second", "Gbit/s in all", "Gbit/s for a front"], rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        handle(*sys.argv[1:])
    else:
        plans = {kind: list(jobs_of(*request)) for kind, request in KINDS.items()}
        report(plans, measure_all(plans))
