"""`top_k`, and `top_p` at 0."""

import numpy as np
import pytest
import torch

from tests.support.sampling import sample
from triton_omni.ar.sampling import sample_rows
from triton_omni.jobs.messages import SamplingParams

LOGITS = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()


@pytest.mark.parametrize(
    ("top_k", "top_p", "expected"),
    [
        (1, 1.0, [0, 1, 0, 0]),
        (2, 1.0, [0, 4 / 7, 0, 3 / 7]),
        (2, 0.5, [0, 1, 0, 0]),  # of all four tokens, a half would take two
        (3, 0.75, [0, 4 / 7, 0, 3 / 7]),
        (2**31 - 1, 1.0, [0.1, 0.4, 0.2, 0.3]),
        (0, 0.0, [0, 1, 0, 0]),
    ],
)
def test_the_distribution(top_k, top_p, expected):
    decoding = SamplingParams(1, temperature=1.0, top_p=top_p, top_k=top_k, seed=1)
    tokens = sample_rows(LOGITS.expand(3000, -1), [(decoding, draw) for draw in range(3000)])
    shares = tokens.bincount(minlength=4) / 3000
    assert shares.tolist() == pytest.approx(expected, abs=0.03)
    assert (shares == 0).tolist() == [share == 0 for share in expected]


def test_without_top_k_a_seed_picks_by_the_inverse_of_the_distribution():
    logits = torch.randn(200, 50, generator=torch.Generator().manual_seed(0))
    decoding = SamplingParams(1, temperature=0.8, top_p=0.9, seed=5)
    expected = []
    for draw, row in enumerate(logits.double().numpy()):
        order = np.argsort(-row)
        sums = np.cumsum(np.exp(row[order] / 0.8))
        kept = sums[sums >= 0.9 * sums[-1]][0]
        expected.append(order[np.argmax(sums >= np.random.default_rng([5, draw]).random() * kept)])
    assert sample_rows(logits, [(decoding, draw) for draw in range(200)]).tolist() == expected


def test_each_row_has_its_own_top_k():
    logits = torch.randn(60, 50, generator=torch.Generator().manual_seed(0))
    draws = [(SamplingParams(1, temperature=row % 3, top_k=row % 5, seed=row), row) for row in range(60)]
    alone = [sample(row, *draw).item() for row, draw in zip(logits, draws, strict=True)]
    assert sample_rows(logits, draws).tolist() == alone
