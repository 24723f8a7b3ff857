from triton_omni.serving.triton.processing import Preprocess


class TritonPythonModel(Preprocess):
    pass
