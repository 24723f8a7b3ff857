from triton_omni.jobs.costs import Work
from triton_omni.jobs.messages import DenoiseJob, Guidance, Noise


def picture_job(key, prefix=(), **changes):
    """One unguided patch, published under `key`."""
    fields = {"id": "job", "request_id": "job", "timeout_s": 600, "branches": {"gen": prefix}}
    fields |= {"size": (16, 16), "noise": Noise(0, (), 64), "time_points": 2, "timestep_shift": 1}
    fields |= {"guidance": Guidance(1, 1, (0, 1), "global", 0), "output_keys": {"pixels": key}, **changes}
    steps = fields["time_points"] - 1
    return DenoiseJob(**fields, work=Work(fields["noise"].count // 64, 0, steps, steps))
