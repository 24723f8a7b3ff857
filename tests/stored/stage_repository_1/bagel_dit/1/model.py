from triton_omni.serving.triton.stages import Dit


class TritonPythonModel(Dit):
    pass
