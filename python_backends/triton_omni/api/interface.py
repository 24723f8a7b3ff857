"""The calls that `Client` and `Pipeline` have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping

from triton_omni.api.adapters import AdapterSource, checked_adapter_name, read_adapter
from triton_omni.api.errors import InvalidArgument
from triton_omni.api.images.sources import Source, read_mask, read_sources
from triton_omni.api.request import checked_samples
from triton_omni.api.result import Result, Update

OnUpdate = Callable[[Update], object]


class Bagel(ABC):
    def generate(
        self,
        text_input: str,
        images: Source | Iterable[Source] | None = None,
        *,
        on_update: OnUpdate | None = None,
        mask: Source | None = None,
        **inputs: object,
    ) -> Result:
        """Run one request. `inputs` are the Triton model's. An exception in `on_update` cancels it."""
        if "n" in inputs:
            raise InvalidArgument("n is for generate_many, which returns a list of results")
        return self.generate_many(text_input, images, n=1, on_update=on_update, mask=mask, **inputs)[0]

    def generate_many(
        self,
        text_input: str,
        images: Source | Iterable[Source] | None = None,
        *,
        n: int,
        on_update: OnUpdate | None = None,
        mask: Source | None = None,
        **inputs: object,
    ) -> list[Result]:
        """Run one request for `n` answers. Answer i has the seed + i, and all have the same adapter."""
        inputs = {**inputs, "text_input": text_input}
        return self._generate(inputs, read_sources(images), read_mask(mask), checked_samples(n), on_update)

    def load_adapter(
        self, name: str, adapter: AdapterSource, config: Mapping[str, object] | None = None
    ) -> str:
        """Make `lora=name` pick this adapter from now on, and return its digest.

        `adapter` is a safetensors file's bytes, or the path of one or of a PEFT folder on this machine.
        `config` has the keys of an `adapter_config.json`, and overrides those of the folder's.
        """
        return self._load_adapter(checked_adapter_name(name), *read_adapter(adapter, config))

    @abstractmethod
    def unload_adapter(self, name: str) -> None:
        """Requests that have picked the adapter still finish with it."""

    @abstractmethod
    def list_adapters(self) -> dict[str, str]:
        """Return each adapter's digest, by its name."""

    @abstractmethod
    def _load_adapter(self, name: str, file: bytes, config: bytes) -> str: ...

    @abstractmethod
    def _generate(
        self,
        inputs: dict[str, object],
        files: list[bytes],
        mask: bytes | None,
        samples: int,
        on_update: OnUpdate | None,
    ) -> list[Result]: ...
