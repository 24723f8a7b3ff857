"""Writes the request's inputs into the models' configs: python -m build_scripts.model_configs"""

import re
from pathlib import Path

from triton_omni.api.tensors import INPUTS

_REPOSITORY = Path(__file__).resolve().parents[1] / "model_repository"


def configs() -> dict[Path, str]:
    """Return the up-to-date text of the config of each model that takes a request."""
    declared = ",\n".join(
        f'  {{ name: "{name}" data_type: TYPE_{datatype.replace("BYTES", "STRING")} dims: [{length}]'
        + (" }" if name == "text_input" else " optional: true }")
        for name, (datatype, length) in INPUTS.items()
    )
    mapped = "".join(f'      input_map {{ key: "{name}" value: "{name}" }}\n' for name in INPUTS)
    texts = {}
    for model in "bagel", "bagel_preprocess", "bagel_stream":
        path = _REPOSITORY / model / "config.pbtxt"
        text = re.sub(r"(?ms)^input \[.*?^\]", f"input [\n{declared}\n]", path.read_text())
        texts[path] = re.sub(r"(?: +input_map .*\n)+", mapped, text, count=1)  # the ensemble's first step
    return texts


if __name__ == "__main__":
    for config, content in configs().items():
        config.write_text(content)
