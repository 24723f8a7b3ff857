"""A request's inputs as Triton's tensors. Both follow from `Request`."""

from typing import Any, NamedTuple

from triton_omni.api.request import Request


class TensorSpec(NamedTuple):
    datatype: str  # as the inference protocol spells it
    length: int = 1  # -1 is any


def _spec(schema: dict[str, Any]) -> TensorSpec:
    schema = schema.get("anyOf", [schema])[0]  # the other is null
    if fixed := schema.get("prefixItems"):
        return TensorSpec(_spec(fixed[0]).datatype, len(fixed))
    if schema["type"] == "array":
        return TensorSpec(_spec(schema["items"]).datatype, -1)
    integer = "INT32" if schema.get("maximum", 2**31) < 2**31 else "INT64"
    return TensorSpec({"string": "BYTES", "boolean": "BOOL", "number": "FP32"}.get(schema["type"], integer))


_FIELDS = {name: _spec(schema) for name, schema in Request.model_json_schema()["properties"].items()}
_FILES = {"images": TensorSpec("BYTES", -1), "mask": TensorSpec("BYTES")}
INPUTS = {"text_input": _FIELDS["text_input"], **_FILES, **_FIELDS}
PAIRS = tuple(name for name, spec in INPUTS.items() if spec.length == 2)


def binary_tensor(name: str, value: bytes) -> tuple[str, int, bytes]:
    """Return the datatype, length and raw bytes of an input of one of the other models."""
    if name == "file":
        return "UINT8", len(value), value
    return "BYTES", 1, len(value).to_bytes(4, "little") + value
