from triton_omni.serving.triton.steward import Steward


class TritonPythonModel(Steward):
    pass
