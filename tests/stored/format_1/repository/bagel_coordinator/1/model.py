from triton_omni.serving.triton.coordinator import CoordinatorModel


class TritonPythonModel(CoordinatorModel):
    pass
