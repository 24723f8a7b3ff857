import subprocess
import sys


def test_a_client_loads_only_its_own_packages():
    code = "import sys; from triton_omni import Client; Client(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.split(".")[1] for name in loaded if name.startswith("triton_omni.")} == {"api", "client"}
    assert not {"torch", "tokenizers", "safetensors"} & set(loaded)
