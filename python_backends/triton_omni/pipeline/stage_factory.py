"""Builds the AR and DiT stages from the settings, in separate processes or in one."""

import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from triton_omni.api.errors import SetupError
from triton_omni.ar.pytorch.engine import PyTorchEngine
from triton_omni.ar.trtllm.start import start_engine
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.grammar import Grammars
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.bagel.layers.kernels import Kernels
from triton_omni.bagel.layers.selection import choose_kernels
from triton_omni.bagel.loading.loader import check_weights, choose_device, load
from triton_omni.bagel.loading.lora import attach_adapters
from triton_omni.bagel.model.models import ImageModel, TextModel
from triton_omni.bagel.model.transformer import Expert
from triton_omni.dit.adapters import AdapterCache
from triton_omni.dit.parallel.group import RankGroup
from triton_omni.dit.pass_graphs import PassGraphs
from triton_omni.dit.stage import DitStage
from triton_omni.export.cache import cached_text_model
from triton_omni.export.tensorrt.running import find_tensorrt_plans, use_tensorrt_plans
from triton_omni.jobs.messages import TextJob, Worker
from triton_omni.kv.device_tier import DeviceTier
from triton_omni.kv.store import Store
from triton_omni.kv.tensors import SpanStore
from triton_omni.pipeline.memory.allocator import configure_allocator
from triton_omni.pipeline.memory.devices import refuse_faulty_gpus
from triton_omni.pipeline.memory.needs import graph_tokens, resident_tokens
from triton_omni.pipeline.self_check.split import check_split
from triton_omni.runtime.metrics import Metrics
from triton_omni.settings import Settings
from triton_omni.settings.placement import shares_a_process
from triton_omni.settings.planned import PlannedSettings


class StageFactory:
    def __init__(self, checkpoint: Checkpoint, store: Store, settings: Settings, metrics: Metrics) -> None:
        refuse_faulty_gpus(settings)  # a plain tritonserver has no launcher to do it
        check_weights(checkpoint, settings)
        self.checkpoint, self.settings, self._metrics = checkpoint, PlannedSettings.of(settings), metrics
        self._dtype: torch.dtype = getattr(torch, settings.dtype)
        self._store, self._shares = store, _shares_a_device(settings)
        # The AR stage uses this store, and so does the DiT stage if they share a device.
        self.spans = self._device_tier(0) if self._shares else SpanStore(store, checkpoint, settings, metrics)
        self.image_model: ImageModel | None = None
        self.ranks: RankGroup | None = None
        self._text_model: TextModel | None = None
        self._has_trtllm = False  # in this process

    def ar(self) -> Worker[TextJob]:
        device = choose_device(self.settings.ar_device or self.settings.device)
        configure_allocator(self.settings, "ar", device)
        vocabulary = Grammars(Tokenizer(self.checkpoint)).vocabulary
        if self.settings.ar_engine == "trtllm":
            self._has_trtllm = True
            export = partial(cached_text_model, self.checkpoint, self.settings.dtype)
            config = self.checkpoint.config.transformer
            return start_engine(export, config, vocabulary, device, self.spans, self.settings, self._metrics)
        quantize, kernels = self.settings.quantize, _kernels(self.checkpoint, self.settings, device)
        self._text_model = load(TextModel, self.checkpoint, device, self._dtype, quantize, kernels=kernels)
        return PyTorchEngine(self._text_model, vocabulary, self.spans, self.settings, self._metrics)

    def dit(self, replica: int = 0, folder: Path | None = None) -> DitStage:
        """Build the DiT stage, after `ar` if they share weights. Ranks put their rendezvous in `folder`."""
        checkpoint, settings, text = self.checkpoint, self.settings, self._text_model
        device, *others = map(choose_device, settings.dit_group(replica))
        shared = text.text_expert if text and self._shares else None
        if device.type == "cuda" and self._dtype == torch.float32:
            torch.backends.cudnn.allow_tf32 = False  # TF32 would leave the VAE's convolutions only 10 bits
        tensorrt_plans = find_tensorrt_plans(checkpoint, settings, device)
        with ExitStack() as unless_started:
            if others:
                follower = partial(_load_follower, checkpoint, checkpoint.fingerprint, settings)
                self.ranks = RankGroup([device, *others], follower, folder or Path(tempfile.gettempdir()))
                unless_started.callback(self.ranks.close)
            self.image_model = model = _load_image_model(checkpoint, settings, device, shared)
            attach_adapters(model, checkpoint, settings)
            use_tensorrt_plans(model, tensorrt_plans, checkpoint.fingerprint, settings.dtype)
            if self.ranks:
                self.ranks.start(partial(check_split, model, settings))
            spans = self.spans if self._shares else self._device_tier(replica)
            tokens = graph_tokens(settings, device.type)
            # TensorRT-LLM may synchronise the whole device at any time, which would break a capture.
            graphs = PassGraphs.on(device, tokens) if tokens and not self._has_trtllm else None
            adapters = AdapterCache(model, self._store, settings)
            stage = DitStage(model, spans, adapters, self._metrics, self.ranks, settings.held_tokens, graphs)
            unless_started.pop_all()
        return stage

    def _device_tier(self, replica: int) -> DeviceTier:
        settings = self.settings
        device, budget = choose_device(settings.dit_devices[replica]), resident_tokens(settings)
        write_back = self._shares and settings.kv_store == ("shm",)  # so no other process reads KV
        return DeviceTier(
            self._store, self.checkpoint, settings, self._metrics, device, budget, write_back=write_back
        )


def _shares_a_device(settings: Settings) -> bool:
    if not shares_a_process(settings):
        return False
    return choose_device(settings.ar_device or settings.device) == choose_device(settings.dit_devices[0])


def _load_image_model(
    checkpoint: Checkpoint, settings: PlannedSettings, device: torch.device, shared: Expert | None = None
) -> ImageModel:
    configure_allocator(settings, "dit", device)
    dtype = getattr(torch, settings.dtype)
    kernels = shared.kernels if shared else _kernels(checkpoint, settings, device)
    return load(
        ImageModel, checkpoint, device, dtype, settings.quantize, shared, kernels, bool(settings.offload)
    )


def _load_follower(
    checkpoint: Checkpoint, fingerprint: str, settings: PlannedSettings, device: torch.device
) -> ImageModel:
    """Load the model in a follower's process, which may start long after the leader has loaded.

    A follower gets every adapter from the leader.
    """
    if checkpoint.fingerprint != fingerprint:
        changed = f"{checkpoint.folder} or a merged adapter has changed since rank 0 read it"
        raise SetupError(f"{changed}; restart the server")
    model = _load_image_model(checkpoint, settings, device)
    del model.vit, model.vae
    return model


def _kernels(checkpoint: Checkpoint, settings: Settings, device: torch.device) -> Kernels:
    config, dtype = checkpoint.config.transformer, getattr(torch, settings.dtype)
    return choose_kernels(settings.kernels, config, device, dtype, settings.quantize)
