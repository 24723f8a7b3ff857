from triton_omni.serving.triton.stages import Ar


class TritonPythonModel(Ar):
    pass
