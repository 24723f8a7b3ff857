"""The name under which earlier versions rendered `HealthModel` into a stage server's repository."""

from triton_omni.serving.triton.health import HealthModel

Steward = HealthModel
