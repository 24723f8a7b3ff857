"""Our calls to TensorRT-LLM 1.2's LLM API."""

import os
import secrets
from collections.abc import AsyncGenerator
from contextlib import suppress
from pathlib import Path

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.inputs.utils import get_cache_salt_id
from tensorrt_llm.llmapi.llm_args import CudaGraphConfig, KvCacheConfig, KvCacheConnectorConfig
from torch import Tensor

from triton_omni.api.errors import SetupError
from triton_omni.ar.trtllm import connector
from triton_omni.ar.trtllm.handoff import Handoff, HandoffRegistry
from triton_omni.ar.trtllm.job_runner import ExecutorHung
from triton_omni.ar.trtllm.kv_pool import TrtllmKvPool
from triton_omni.ar.trtllm.limits import TOKENS_PER_BLOCK, Limits
from triton_omni.bagel.spec.config import TransformerConfig
from triton_omni.settings import Settings

_MEMORY_FRACTION = 0.99  # the pool may take this much of the free memory; `max_tokens` is the real cap
_MOST_GRAPHS = 128  # each takes memory, and time at every start
_NO_END_ID = -1


class _Collector:
    """A logits processor. The executor pickles it for other ranks, even with none, and keeps the original."""

    def __init__(self, handoffs: HandoffRegistry, handoff: Handoff) -> None:
        self._handoffs, self._handoff = handoffs, handoff

    def __call__(
        self, request_id: int, logits: Tensor, token_ids: list[list[int]], stream: object, client_id: object
    ) -> None:
        self._handoffs.collect(self._handoff, logits)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return object, ()  # the copy is thrown away, and an error while making it would end the executor


class TrtllmClient:
    def __init__(self, folder: Path, config: TransformerConfig, settings: Settings, limits: Limits) -> None:
        """Load the Qwen3 model in `folder`."""
        os.environ["TLLM_WORKER_USE_SINGLE_PROCESS"] = "1"  # or the connector would run in an MPI worker
        self._handoffs, self._overlaps = HandoffRegistry(), settings.async_scheduling
        sizes = list(range(1, min(limits.jobs, _MOST_GRAPHS) + 1))
        # A graph skips only the connector's layer hooks, which are empty. Padding would use up a block.
        graphs = CudaGraphConfig(batch_sizes=sizes, enable_padding=False)
        with connector.using(self._handoffs):
            self._llm = LLM(
                model=str(folder),
                dtype=settings.dtype,
                skip_tokenizer_init=True,
                attn_backend="TRTLLM",  # decides the order inside a block
                cuda_graph_config=graphs if settings.cuda_graphs else None,
                disable_overlap_scheduler=not self._overlaps,
                enable_chunked_prefill=False,
                max_batch_size=limits.jobs,
                max_seq_len=limits.job_tokens,
                max_num_tokens=limits.job_tokens,  # a prompt must fit whole, with its placeholders
                kv_cache_config=KvCacheConfig(
                    enable_block_reuse=True,  # without it the connector is never asked for a prefix
                    tokens_per_block=TOKENS_PER_BLOCK,
                    max_tokens=(limits.blocks + 1) * TOKENS_PER_BLOCK,  # one spare, as the library rounds
                    free_gpu_memory_fraction=_MEMORY_FRACTION,
                ),
                kv_connector_config=KvCacheConnectorConfig(
                    connector_module=connector.__name__,
                    connector_scheduler_class=connector.Scheduler.__name__,
                    connector_worker_class=connector.Worker.__name__,
                ),
            )
        with suppress(AttributeError):  # these attributes are private; without them, only memory leaks
            manager = self._llm._executor.engine.kv_connector_manager
            self._handoffs.library_records = manager.scheduler_output_manager.requests
        try:
            if self._handoffs.pool_tensor is None:
                raise SetupError("it gave the connector no KV pool")
            self.pool = self._handoffs.pool = TrtllmKvPool(self._handoffs.pool_tensor, config)
        except SetupError:
            self.close()
            raise

    @property
    def silent_s(self) -> float:
        return self._handoffs.silent_s

    async def generate(self, handoff: Handoff) -> AsyncGenerator[list[int] | None, None]:
        """Yield all the tokens so far at each step, then None. Closing this withdraws the hand-off."""
        decoding = handoff.sampler.params
        # The library checks stop tokens in Python, request by request, and `end_id` for a whole batch.
        end_id, *other_stops = decoding.stop_ids or (_NO_END_ID,)
        parameters = SamplingParams(
            max_tokens=decoding.max_tokens,
            end_id=end_id,
            stop_token_ids=other_stops or None,
            include_stop_str_in_output=True,
            detokenize=False,
            logits_processor=_Collector(self._handoffs, handoff) if handoff.is_sampled_here else None,
        )
        # Reuse is keyed on ids and salt, and all placeholders look alike: no two jobs may share a salt.
        salt = secrets.token_hex(16)
        with self._handoffs.offering(get_cache_salt_id(salt), handoff):
            prompt = {"prompt_token_ids": list(handoff.prompt)}
            request = self._llm.generate_async(prompt, parameters, streaming=True, cache_salt=salt)
            try:
                async for output in request:
                    yield list(output.outputs[0].token_ids)
                handoff.answered = True
                yield None
            except Exception as error:
                if self._overlaps:  # with overlap, the executor's loop ends after a failed step
                    raise ExecutorHung(f"a step failed, which ends TensorRT-LLM: {error}") from error
                raise
            finally:
                if not request.finished:
                    request.abort()

    def close(self) -> None:
        self._llm.shutdown()
