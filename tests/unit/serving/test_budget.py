import random

import pytest

from triton_omni.serving.openai.http.budget import BodyBudget

CAPACITY, LARGE_CAPACITY, SMALL = 2560, 2240, 10


def budget_with(**sizes):
    budget = BodyBudget(CAPACITY)
    for key, size in sizes.items():
        budget.open(key)
        assert budget.charge(key, size, last=False) == []
    return budget


def test_the_youngest_large_bodies_make_room_and_no_more_than_needed():
    budget = budget_with(old=1000, middle=600, young=600, small=SMALL)
    assert budget.charge("old", 100, last=False) == ["young"]
    assert budget.held == 1700 + SMALL


def test_nobody_is_refused_for_a_body_that_would_still_not_fit():
    budget = budget_with(old=2000, middle=100, young=100)
    assert budget.charge("middle", 141, last=False) == ["middle"]


@pytest.mark.parametrize("seed", range(30))
def test_any_order_of_events_keeps_the_rules(seed):
    rng, budget = random.Random(seed), BodyBudget(CAPACITY)
    sizes, whole = {}, set()
    for new in range(400):
        arriving = [key for key in sizes if key not in whole]
        if not arriving or rng.random() < 0.3:
            budget.open(new)
            sizes[new] = 0
        elif rng.random() < 0.15:
            budget.release(key := rng.choice(list(sizes)))
            del sizes[key]
        else:
            key, last = rng.choice(arriving), rng.random() < 0.1
            count = rng.randint(0, rng.choice([SMALL, 600]))
            sizes[key] += count
            refused = budget.charge(key, count, last=last)
            if refused != [key]:
                assert all(other > key and other not in whole and sizes[other] > SMALL for other in refused)
            elif sizes[key] <= SMALL:
                assert sum(size for size in sizes.values() if size <= SMALL) > CAPACITY - LARGE_CAPACITY
            for other in refused:
                del sizes[other]
                budget.release(other)  # as its request ends
            if last:
                whole.add(key)
        assert budget.held == sum(sizes.values()) <= CAPACITY
        assert sum(size for size in sizes.values() if size > SMALL) <= LARGE_CAPACITY
    for key in sizes:
        budget.release(key)
    assert budget.held == 0


@pytest.mark.parametrize("seed", range(30))
def test_uploads_that_are_retried_at_once_all_get_through(seed):
    rng, budget = random.Random(seed), BodyBudget(CAPACITY)
    sent = dict.fromkeys(range(8), 0)
    for key in sent:
        budget.open(key)
    for _ in range(3000):
        key = rng.choice(list(sent))
        sent[key] += 100
        for refused in budget.charge(key, 100, last=sent[key] == 2200):
            sent[refused] = 0
            budget.open(refused)
        if sent[key] == 2200:
            budget.release(key)
            del sent[key]
        if not sent:
            return
    pytest.fail(f"{len(sent)} uploads never finished")
