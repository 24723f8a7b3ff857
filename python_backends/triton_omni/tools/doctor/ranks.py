"""Whether devices can split a picture. The demo model shows that, and needs no memory to speak of."""

from collections.abc import Iterator

import torch

from triton_omni.api.errors import RequestError, SetupError
from triton_omni.client import Client
from triton_omni.serving.launcher.supervisor import private_server
from triton_omni.settings import Settings, parse_settings
from triton_omni.tools.doctor.findings import Finding, Verdict


def try_groups(settings: Settings, *, requests: bool) -> Iterator[Finding]:
    """Those of `dit_parallel`, or else one of all GPUs, whose failure would not stop this server."""
    asked = settings.dit_parallel > 1
    for group in dict.fromkeys(_groups(settings)):
        devices = ", ".join(group)
        if not requests:
            yield Finding("ranks", f"{devices}: --no-requests was given", Verdict.SKIPPED)
            continue
        own = {"device": group[0], "dit_device": group, "dit_parallel": len(group), "dtype": settings.dtype}
        try:
            with private_server(parse_settings(own)) as address:  # whose start compares them with one rank
                Client(address).generate("a red circle", num_inference_steps=3, seed=0)
        except (SetupError, RequestError, OSError) as error:
            verdict = Verdict.BROKEN if asked else Verdict.WARNING
            yield Finding("ranks", f"--dit-parallel would fail on {devices}: {error}", verdict)
        else:
            yield Finding(
                "ranks", f"{devices} passed their self-check, and split a picture of the demo model"
            )


def _groups(settings: Settings) -> list[tuple[str, ...]]:
    if settings.dit_parallel > 1:
        return [tuple(map(str, settings.dit_group(index))) for index in range(len(settings.dit_devices))]
    gpus = torch.cuda.device_count() if set(settings.dit_devices) - {"cpu"} else 0
    # In reverse, so that the trial cannot pass only because each rank has its GPU's number.
    return [tuple(f"cuda:{index}" for index in reversed(range(gpus)))] if gpus > 1 else []
