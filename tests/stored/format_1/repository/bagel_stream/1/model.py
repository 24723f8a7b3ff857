from triton_omni.serving.triton.stream import Stream


class TritonPythonModel(Stream):
    pass
