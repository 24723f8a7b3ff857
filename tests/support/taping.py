"""A stand-in for CUDA graphs, on a CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats operations on the same memory, without the Python around them."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation is not torch.ops.aten.lift_fresh.default, "a graph cannot copy from the host"
        assert operation is not torch.ops.aten._local_scalar_dense.default, "nor read the device"
        result = operation(*arguments, **options or {})
        self._calls.append((operation, arguments, options or {}, result))
        return result

    def replay(self):
        for operation, arguments, options, result in self._calls:
            for old, new in zip(
                tree_leaves(result), tree_leaves(operation(*arguments, **options)), strict=True
            ):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Taping:
    def __init__(self):
        self.captured, self.replayed_rows = 0, []

    def __call__(self, work):
        self.captured += 1
        with Tape() as tape:
            result = work()

        def replay():
            result.fill_(torch.nan)
            tape.replay()
            self.replayed_rows.append(len(result))
            return result.clone()

        return replay
