"""The `info` output, which says how an answer came about."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from triton_omni.api.request import Request
from triton_omni.coordinator.generation import Generation
from triton_omni.coordinator.plan import Reply, RequestPlan
from triton_omni.coordinator.planner import Planner
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.coordinator.span_tree import TextSpan
from triton_omni.jobs.messages import AnswerPart
from triton_omni.jobs.ticket import Prefix, next_position, slot_count

_PHASES = ("read", "queue", "prefill", "decode", "transfer", "denoise", "preview", "vae", "total")
# A stored model repository may not declare these inputs, and must still accept `info.request`.
_OPTIONAL = (
    *("answer_prefix", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"),
    *("logprobs", "top_logprobs", "response_format", "structured_outputs", "output_compression"),
    *("recipe", "noise_level"),
)


def describe(
    plan: RequestPlan,
    planner: Planner,
    generation: Generation,
    parts: Sequence[AnswerPart],
    context: RequestContext,
    cached: Container[int],
    identity: Mapping[str, str],
    dropped: Sequence[str],
) -> dict[str, Any]:
    tree, request, latent_size = generation.tree, plan.request, planner.config.latent_size
    question = next((each.question for each in plan.first_round.actions if isinstance(each, Reply)), ())
    branches = _measure(tree.join(tree.branches) or {}, len(question))
    if question:  # it has no ticket, but the answer did read it
        tree.extend("gen", TextSpan(question))
    latents = [part.latent for part in parts if not isinstance(part, str)]
    unused = {name for name in _OPTIONAL if getattr(request, name) == Request.model_fields[name].default}
    if not request.interleaves:
        unused |= {"max_pictures", "draw_marker"}
    effective = request.model_dump(mode="json", exclude={"messages", *unused}, exclude_none=True)
    info: dict[str, Any] = {
        **context.names,
        "seed": plan.seed,
        "request": {name: value for name, value in effective.items() if value != []},
        "fingerprint": {**identity, "kernels": _name_kernels(context.kernels)},
        "parts": ["text" if isinstance(part, str) else "image" for part in parts],
        "finish_reason": generation.finish_reason,
        "usage": {
            "prompt_tokens": plan.prompt_tokens,
            "completion_tokens": sum(len(transcript.ids) for transcript in generation.transcripts.values()),
        },
        "cached_tokens": sum(tree.spans[span].tokens for span in tree.branches["gen"] if span in cached),
        "timings_ms": _timings_ms(context.seconds),
        "branches": branches,
        "spans": tree.outline(cached),
        "latent_shape": [sum(map(len, latents)) // (4 * latent_size), latent_size],
    }
    if request.think:
        texts = generation.transcripts.values()
        info["usage"]["reasoning_tokens"] = sum(each.count_thought_tokens() for each in texts)
    if plan.drawing:
        info["drawn"] = plan.drawing.size._asdict()
    if plan.drawing and plan.sde:
        info["trajectory_shape"] = [plan.sde.count + 1, plan.drawing.work.patches, latent_size]
    if dropped:
        info["dropped_images"] = list(dropped)
    if request.logprobs:
        info["logprobs"] = [entry for each in generation.transcripts.values() for entry in each.logprobs]
    if request.interleaves:
        info["rounds"] = [
            {
                "parts": each.parts,
                "timings_ms": _timings_ms(each.seconds),
                "branches": _measure(each.branches),
            }
            for each in generation.rounds
        ]
    if plan.drawing and (name := request.lora):
        info["lora"] = {"name": name, "digest": context.adapter, "scale": request.lora_scale}
    return info


def _timings_ms(seconds: Mapping[str, float]) -> dict[str, float]:
    return {phase: round(1000 * seconds.get(phase, 0), 2) for phase in _PHASES}


def _measure(branches: Mapping[str, Prefix], more_tokens: int = 0) -> dict[str, dict[str, int]]:
    return {
        name: {"tokens": slot_count(path) + more_tokens, "next_position": next_position(path) + more_tokens}
        for name, path in branches.items()
    }


def _name_kernels(by_stage: Mapping[str, str]) -> str:
    """A request that only TensorRT-LLM has computed used none of our kernels."""
    if len(set(by_stage.values())) > 1:
        return "; ".join(f"{stage}: {kernels}" for stage, kernels in sorted(by_stage.items()))
    return next(iter(by_stage.values()), "none")
