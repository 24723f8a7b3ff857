from triton_omni.serving.triton.adapters import Adapters


class TritonPythonModel(Adapters):
    pass
