"""Requests through two stores at once."""

from tests.support import workload
from tests.support.held_store import Counts, Hold, wait_for_losers
from tests.unit.kv.test_stores import BOTH, files_under, late_warnings, store_in
from triton_omni import Pipeline, pipeline
from triton_omni.kv import opening


def test_late_losers_harm_no_later_request(small_checkpoint, tmp_path, monkeypatch, caplog):
    requests = [workload.EDIT, workload.PICTURE, {**workload.CHAT, "images": [workload.WIDE]}]

    def answers(pipe, **extra):
        results = [pipe.generate(**request, return_latent=True, **extra) for request in requests]
        return [(one.text, one.image_bytes, one.latent.tobytes()) for one in results]

    options = {"dtype": "float32", "self_check": False, "span_cache_bytes": 0}
    with Pipeline(small_checkpoint, **options) as plain:
        expected = answers(plain)
    far, metrics = store_in(tmp_path), Counts()
    monkeypatch.setattr(opening, "MooncakeStore", lambda *_: far)
    monkeypatch.setattr(pipeline, "Metrics", lambda: metrics)
    with Pipeline(small_checkpoint, **options, **BOTH) as racing:
        loads, saves = Hold(far, "get"), Hold(far, "put")
        assert answers(racing) == expected
        assert metrics.stale == 0
        assert min(len(loads.caught), len(saves.caught)) >= len(requests)

        def lift_in_the_middle_of_a_later_request(update):
            if update.event == "step":
                loads.lift()
                saves.lift()

        assert answers(racing, on_update=lift_in_the_middle_of_a_later_request) == expected
        wait_for_losers()
        assert metrics.stale >= len(loads.caught) + len(saves.caught)
        assert answers(racing) == expected
    wait_for_losers()
    assert len(late_warnings(caplog)) == 1
    assert files_under(tmp_path) == []
