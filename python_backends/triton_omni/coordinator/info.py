"""The `info` output, which says how an answer came about."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from triton_omni.coordinator.generation import Generation
from triton_omni.coordinator.plan import Planner, Reply, RequestPlan
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.coordinator.span_tree import TextSpan
from triton_omni.jobs.messages import Picture
from triton_omni.jobs.ticket import next_position, slot_count

_PHASES = ("queue", "prefill", "decode", "transfer", "denoise", "vae", "total")


def describe(
    plan: RequestPlan,
    planner: Planner,
    generation: Generation,
    parts: Sequence[str | Picture],
    context: RequestContext,
    cached: Container[int],
    identity: Mapping[str, str],
) -> dict[str, Any]:
    tree, transcripts, latent_size = (
        generation.tree,
        [*generation.transcripts.values()],
        planner.config.latent_size,
    )
    question = next((each.question for each in plan.rounds if isinstance(each, Reply)), ())
    branches = {
        name: {
            "tokens": slot_count(prefix) + len(question),
            "next_position": next_position(prefix) + len(question),
        }
        for name, prefix in (tree.join(tree.branches) or {}).items()
    }
    if question:  # it has no ticket, but the answer did read it
        tree.extend("gen", TextSpan(question))
    latent = next((part.latent for part in reversed(parts) if isinstance(part, Picture)), b"")
    effective = plan.request.model_dump(mode="json", exclude={"messages"}, exclude_none=True)
    info = {
        **context.names,
        "seed": plan.seed,
        "request": {name: value for name, value in effective.items() if value != []},
        "fingerprint": {**identity, "kernels": _name_kernels(context.kernels)},
        "parts": ["text" if isinstance(part, str) else "image" for part in parts],
        "finish_reason": transcripts[-1].finish_reason if transcripts else "stop",
        "usage": {
            "prompt_tokens": plan.prompt_tokens,
            "completion_tokens": sum(len(transcript.ids) for transcript in transcripts),
        },
        "cached_tokens": sum(tree.spans[span].tokens for span in tree.branches["gen"] if span in cached),
        "timings_ms": {phase: round(1000 * context.seconds[phase], 2) for phase in _PHASES},
        "branches": branches,
        "spans": tree.outline(cached),
        "latent_shape": [len(latent) // (4 * latent_size), latent_size],
    }
    if plan.drawing and (name := plan.request.lora):
        info["lora"] = {"name": name, "digest": planner.adapters[name], "scale": plan.request.lora_scale}
    return info


def _name_kernels(by_stage: Mapping[str, str]) -> str:
    """A request that only TensorRT-LLM has computed used none of our kernels."""
    if len(set(by_stage.values())) > 1:
        return "; ".join(f"{stage}: {kernels}" for stage, kernels in sorted(by_stage.items()))
    return next(iter(by_stage.values()), "none")
