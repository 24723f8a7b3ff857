"""When `Client` tries again. Its transport and its clock are stand-ins."""

import json
from types import SimpleNamespace

import pytest

from triton_omni import Client, Overloaded, SetupError, StageFailed

FULL = Overloaded("the server is full")


@pytest.fixture
def pauses(monkeypatch):
    slept = []
    monkeypatch.setattr(
        "triton_omni.client.time", SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept))
    )
    return slept


def client_that_meets(*attempts, **options):
    client, attempts = Client(**options), iter(attempts)

    def stream(inputs, files, samples):
        assert files == [b"file"]
        for event in next(attempts):
            if isinstance(event, Exception):
                raise event
            info = json.dumps({"event": event, "latent_shape": [0, 1], "parts": ["text"]})
            yield {"info": info, "text_output": "a" * (event == "text"), "image": "", "latent": []}

    client._stream = stream
    return lambda **more: client.generate("a cat", iter([b"file"]), **more)


def test_it_does_not_unless_asked_to(pauses):
    with pytest.raises(Overloaded):
        client_that_meets([FULL], ["done"])()
    assert pauses == []


def test_it_does_after_a_refusal_even_of_a_queued_request(pauses):
    assert client_that_meets([FULL], ["queued", FULL], ["queued", "text", "done"], retry_s=9)().text == "a"
    assert len(pauses) == 2


@pytest.mark.parametrize(
    "attempt", [["text", FULL], ["step", FULL], ["step", "queued", FULL], [StageFailed("dit")]]
)
def test_it_repeats_nothing_that_has_shown_progress_or_failed_otherwise(pauses, attempt):
    with pytest.raises(type(attempt[-1])):
        client_that_meets(attempt, ["done"], retry_s=9)(on_update=lambda _: None)


def test_progress_that_nobody_saw_is_repeated_and_not_returned_twice(pauses):
    assert client_that_meets(["text", FULL], ["text", "done"], retry_s=9)().text == "a"


def test_a_callbacks_own_error_is_no_refusal(pauses):
    def ask_another_server(_):
        raise FULL

    with pytest.raises(Overloaded):
        client_that_meets(["queued"], ["done"], retry_s=9)(on_update=ask_another_server)


def test_the_pauses_grow_differ_and_end(pauses):
    with pytest.raises(Overloaded):
        client_that_meets(*[[FULL]] * 99, retry_s=30)()
    assert sum(pauses) == pytest.approx(30)
    assert pauses[0] <= 0.1
    assert all(1 <= pause <= 2 for pause in pauses[5:-1])
    assert len(set(pauses)) == len(pauses)


@pytest.mark.parametrize("retry_s", [-1, float("inf"), float("nan"), "5", None])
def test_the_wait_must_be_bounded(retry_s):
    with pytest.raises(SetupError, match="retry_s is"):
        Client(retry_s=retry_s)
