from triton_omni.ar.sampling import sample_rows


def sample(logits, decoding, draw):
    """The token for `[vocabulary]` logits that have no neighbours."""
    return sample_rows(logits[None], [(decoding, draw)])[0]


def makes_draw(number):
    """For a gate: whether a step's first job samples the token of that number."""
    return lambda step: (draw := step.chunks[0].draw) is not None and draw.number == number
