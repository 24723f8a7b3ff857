"""The span cache alone, under any order of arrivals, publications, losses and departures."""

import itertools
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from triton_omni.coordinator.span_cache import SpanCache
from triton_omni.jobs.ticket import Blob, Ticket, check_prefix, layout_after

STORE_BYTES = 20
SIZES = {ord("a"): 1, ord("b"): 3}
# A span's key is the path up to it.
PATHS = st.text("ab", min_size=1, max_size=3).map(str.encode)
PICK = st.integers(0, 7)


def keys_of(path):
    return [path[:end] for end in range(1, len(path) + 1)]


def ticket_after(prefix, store_key, size):
    """As on a GPU, no two computations have the same checksum."""
    return Ticket(Blob(store_key, size, checksum=store_key), layout_after(tuple(prefix), "model", size, size))


@dataclass
class Request:
    keys: list
    lease: int
    tickets: list
    own_keys: list = field(default_factory=list)


class Cache(RuleBasedStateMachine):
    @initialize(budget=st.sampled_from([1, 4, 10, STORE_BYTES]), most_entries=st.sampled_from([100, 3]))
    def start(self, budget, most_entries):
        self.cache = SpanCache(budget, STORE_BYTES, most_entries)
        self.budget, self.most_entries = budget, most_entries
        self.store, self.requests, self.lost, self.names = {}, {}, set(), map(str, itertools.count())

    def release_freed(self):
        for store_key in self.cache.take_freed():
            del self.store[store_key]  # raises if it is released twice

    def pick(self, number):
        return list(self.requests.items())[number % len(self.requests)]

    @rule(path=PATHS, extra=st.sampled_from([0, 0, 9]), prompt=st.booleans())
    def arrive(self, path, extra, prompt):
        """`extra` is for what is never cached, such as a picture."""
        lease, name = sum(SIZES[letter] for letter in path) + extra, next(self.names)
        if lease + sum(request.lease for request in self.requests.values()) > STORE_BYTES:
            return  # admission makes it wait, whatever is cached
        hits = self.cache.enter(name, lease, keys_of(path))
        self.release_freed()
        assert list(hits) == keys_of(path)[: len(hits)]
        assert not self.lost & {ticket.blob.key for ticket in hits.values()}
        self.requests[name] = Request(keys_of(path), lease, list(hits.values()), [name])
        self.store[name] = extra
        if prompt:
            for _ in path:
                self.compute(-1)
            self.leave(-1)

    @precondition(lambda self: self.requests)
    @rule(number=PICK)
    def compute(self, number):
        name, request = self.pick(number)
        if (done := len(request.tickets)) == len(request.keys):
            return
        key, store_key = request.keys[done], next(self.names)
        ticket = ticket_after(request.tickets, store_key, SIZES[key[-1]])
        self.store[store_key] = ticket.blob.size
        assert sum(self.store.values()) <= STORE_BYTES
        kept = self.cache.offer(name, key, key[:-1] or None, ticket)
        self.release_freed()
        request.tickets.append(kept or ticket)
        if kept is None:
            request.own_keys.append(store_key)

    @precondition(lambda self: self.requests)
    @rule(number=PICK)
    def lose(self, number):
        name, request = self.pick(number)
        self.lost |= {ticket.blob.key for ticket in request.tickets}
        self.cache.drop_pinned(name)
        self.leave(number)

    @precondition(lambda self: self.requests)
    @rule(number=PICK)
    def leave(self, number):
        name, _ = self.pick(number)
        for store_key in self.requests.pop(name).own_keys:
            del self.store[store_key]
        self.cache.leave(name)
        self.release_freed()

    @invariant()
    def every_request_has_an_unbroken_path_in_the_store(self):
        for request in self.requests.values():
            check_prefix(tuple(request.tickets), "model")
            assert {ticket.blob.key for ticket in request.tickets} <= self.store.keys()

    @invariant()
    def the_cache_is_within_its_budget_and_leaves_every_lease_its_room(self):
        requests = self.requests.values()
        own = {store_key for request in requests for store_key in request.own_keys}
        in_use = own | {ticket.blob.key for request in requests for ticket in request.tickets}
        assert self.cache.held_bytes == sum(
            size for store_key, size in self.store.items() if store_key not in own
        )
        assert self.cache.held_bytes <= self.budget
        assert len(self.store.keys() - own - self.lost - in_use) <= self.most_entries
        unused = sum(size for store_key, size in self.store.items() if store_key not in in_use)
        assert unused + sum(request.lease for request in requests) <= STORE_BYTES

    def teardown(self):
        if hasattr(self, "cache"):
            while self.requests:
                self.leave(0)
            self.cache.evict_idle()
            self.release_freed()
            assert (self.store, self.cache.held_bytes) == ({}, 0)


def test_the_cache_yields_to_leases_and_never_pairs_a_span_with_another_parent():
    run_state_machine_as_test(Cache, settings=settings(max_examples=150, stateful_step_count=30))


def serve(cache, path):
    """Return how many spans were hits."""
    tickets = list(cache.enter("request", len(path), keys_of(path)).values())
    hits = len(tickets)
    for key in keys_of(path)[hits:]:
        tickets.append(cache.offer("request", key, key[:-1] or None, ticket_after(tickets, key.decode(), 1)))
    cache.leave("request")
    return hits


def test_the_least_recently_used_span_goes_first_and_a_child_before_its_parent():
    cache = SpanCache(budget=4, store_bytes=100)
    assert [serve(cache, path) for path in (b"ab", b"cd", b"ab")] == [0, 0, 2]
    serve(cache, b"xyz")
    assert cache.take_freed() == ["cd", "c", "ab"]
    assert serve(cache, b"a") == 1


def test_a_span_that_cannot_fit_evicts_nothing():
    cache = SpanCache(budget=4, store_bytes=100)
    serve(cache, b"ab")
    cache.enter("large", 5, [b"x"])
    assert cache.offer("large", b"x", None, ticket_after([], "x", 5)) is None
    assert cache.take_freed() == []


def test_a_span_computed_after_a_private_parent_is_not_cached_under_anothers():
    cache = SpanCache(budget=2, store_bytes=100)
    cache.enter("hog", 2, [b"x"])
    cache.offer("hog", b"x", None, ticket_after([], "x", 2))
    cache.enter("slow", 2, keys_of(b"ab"))
    private = ticket_after([], "the slow request's a", 1)
    assert cache.offer("slow", b"a", None, private) is None
    cache.leave("hog")
    serve(cache, b"a")
    assert cache.offer("slow", b"ab", b"a", ticket_after([private], "ab", 1)) is None
