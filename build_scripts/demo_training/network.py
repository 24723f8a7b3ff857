"""Both halves of BAGEL as one trainable module, and its losses on a batch of spans."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from build_scripts.demo_training.attention import SharedKv, View, ViewAttention
from build_scripts.demo_training.spans import LatentSpan, Span, TextSpan, VitSpan, first_position, lineage
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.tokenizer import Markers
from triton_omni.bagel.layers.kernels import RotaryEmbedding
from triton_omni.bagel.loading.tensor_names import sources
from triton_omni.bagel.model.models import ImageModel, TextModel
from triton_omni.bagel.model.patches import PositionTable, patchify
from triton_omni.bagel.model.transformer import TokenGroup, run_layers
from triton_omni.bagel.spec.config import LATENT_PATCH, BagelConfig

_TEXT_WEIGHT = 0.2
_FULL_WEIGHT_FROM = 0.4  # At smaller times the velocity is mostly noise, which the decoder tolerates.


@dataclass
class _Row:
    """The tokens of one expert, and which of them belong to each span."""

    embeddings: list[Tensor] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    tokens: dict[Span, list[int]] = field(default_factory=dict)

    def place(self, span: Span, count: int) -> None:
        start, position = len(self.positions), first_position(span)
        self.tokens.setdefault(span, []).extend(range(start, start + count))
        self.positions += (
            range(position, position + count) if isinstance(span, TextSpan) else [position] * count
        )

    def extend(self, spans: Sequence[Span], embeddings: Tensor) -> None:
        """Append `[spans, tokens, width]`."""
        self.embeddings.append(embeddings.flatten(0, 1))
        for span in spans:
            self.place(span, embeddings.shape[1])


class Network(nn.Module):
    def __init__(self, config: BagelConfig, markers: Markers) -> None:
        super().__init__()
        self.markers = markers
        self.text, self.image = TextModel(config), ImageModel(config)
        self.image.text_expert = self.text.text_expert
        self._initialise()

    def _initialise(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Embedding | PositionTable):
                nn.init.normal_(module.weight, std=0.4)
        nn.init.zeros_(self.image.llm2vae.weight)
        # Between 0 and 1 the cosines hardly change, and only the first few sines do.
        cosines, sines = self.image.time_mlp.get_parameter("0.weight").detach().chunk(2, 1)
        cosines.zero_()
        sines.normal_(std=0.7)

    @torch.no_grad()
    def read(self, checkpoint: Checkpoint) -> None:
        for model in (self.text, self.image):
            for name, parts in sources(type(model), model.config).items():
                if name != "markers":
                    model.get_parameter(name).copy_(torch.cat(list(map(checkpoint.read, parts))))

    def losses(self, leaves: Sequence[Span]) -> dict[str, Tensor]:
        """Return the next-token loss on the predicted texts, and the flow-matching loss on the targets."""
        spans = list(dict.fromkeys(span for leaf in leaves for span in lineage(leaf)))
        text_row = self._embed_for_text_expert(spans)
        image_row, velocities, times = self._embed_for_image_expert(spans)
        text_states, image_states = self._run(text_row, image_row)

        predicted = [span for span in spans if isinstance(span, TextSpan) and span.predicted]
        logits = self.text.lm_head(
            text_states[[at for span in predicted for at in text_row.tokens[span][:-1]]]
        )
        next_ids = torch.tensor([token for span in predicted for token in span.ids[1:]])
        errors = (self.image.llm2vae(image_states) - velocities).square().mean(1)
        weights = (times / _FULL_WEIGHT_FROM).clamp(max=1).square()  # 0 for sources
        return {
            "text": _TEXT_WEIGHT * functional.cross_entropy(logits, next_ids),
            "flow": (errors * weights).sum() / weights.sum(),
        }

    def _embed_for_text_expert(self, spans: Sequence[Span]) -> _Row:
        row = _Row()
        ids: list[int] = []
        by_shape: dict[torch.Size, list[VitSpan]] = defaultdict(list)
        for span in spans:
            # An image's tokens share a position and see each other, so their order is free.
            own = (
                span.ids if isinstance(span, TextSpan) else (self.markers.image_start, self.markers.image_end)
            )
            ids += own
            row.place(span, len(own))
            if isinstance(span, VitSpan):
                by_shape[span.pixels.shape].append(span)
        row.embeddings.append(self.text.embed_tokens(torch.tensor(ids)))
        for alike in by_shape.values():
            row.extend(alike, self.image.vit(torch.stack([span.pixels for span in alike])))
        return row

    def _embed_for_image_expert(self, spans: Sequence[Span]) -> tuple[_Row, Tensor, Tensor]:
        """Noise the latents. Return them with each token's true velocity and its time."""
        by_shape: dict[torch.Size, list[LatentSpan]] = defaultdict(list)
        for span in spans:
            if isinstance(span, LatentSpan):
                by_shape[span.latent.shape].append(span)
        row, velocities, times = _Row(), [], []
        for shape, alike in by_shape.items():
            clean = patchify(torch.stack([span.latent for span in alike]), LATENT_PATCH)
            time = torch.tensor([span.time for span in alike])
            errors = torch.stack([torch.zeros(shape) if span.error is None else span.error for span in alike])
            velocity = torch.randn(clean.shape) + patchify(errors, LATENT_PATCH) - clean
            noisy = clean + time[:, None, None] * velocity
            row.extend(alike, self.image.embed_latent(noisy, time, shape[1] // LATENT_PATCH))
            velocities.append(velocity.flatten(0, 1))
            times.append(time.repeat_interleave(clean.shape[1]))
        return row, torch.cat(velocities), torch.cat(times)

    def _run(self, text_row: _Row, image_row: _Row) -> tuple[Tensor, Tensor]:
        config, kv = self.text.config.transformer, SharedKv()
        slots = {
            span: tokens + [len(text_row.positions) + token for token in image_row.tokens.get(span, [])]
            for span, tokens in text_row.tokens.items()
        }
        visible = {span: [slot for seen in lineage(span) for slot in slots[seen]] for span in slots}
        groups = []
        for expert, row in ((self.text.text_expert, text_row), (self.image.image_expert, image_row)):
            views = [View(own, visible[span], isinstance(span, TextSpan)) for span, own in row.tokens.items()]
            attention = ViewAttention(kv, views, config.heads // config.kv_heads)
            rotation = RotaryEmbedding(torch.tensor(row.positions), config)
            groups.append(TokenGroup(expert, torch.cat(row.embeddings), rotation, attention))
        text_states, image_states = run_layers(groups)
        assert text_states is not None and image_states is not None
        return text_states, image_states
