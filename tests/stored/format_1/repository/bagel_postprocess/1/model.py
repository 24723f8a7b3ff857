from triton_omni.serving.triton.processing import Postprocess


class TritonPythonModel(Postprocess):
    pass
