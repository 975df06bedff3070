"""Keeping BLAS and torch to one thread during the library's own work.

Our matrices are small and many, and numpy, scipy and torch each bring threads that spin while
they wait. With their defaults an analysis or a fit runs several times slower, tens of times
on a busy machine, and its last digits depend on the number of cores.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import scipy.linalg  # noqa: F401  (loads both BLAS libraries, for the controller to find)
from threadpoolctl import ThreadpoolController

_controller = cache(ThreadpoolController)
# The limit is the whole process's, so it holds until the last Python thread lets go.
_lock, _limit = threading.Lock(), ExitStack()
_holders: set[int] = set()


@contextmanager
def single_threaded(single: bool = True) -> Iterator[None]:
    """Limit BLAS to one thread in a block or function. False lifts that for a user's model."""
    before = _hold(single)
    try:
        yield
    finally:
        _hold(before)


@contextmanager
def single_threaded_torch() -> Iterator[None]:
    """Limit torch as well, for the models that use it."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with single_threaded():
            yield
    finally:
        torch.set_num_threads(before)


def _hold(single: bool) -> bool:
    """Take or release this thread's hold on the limit, and return whether it had one."""
    with _lock:
        me = threading.get_ident()
        before = me in _holders
        if single and not _holders:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        (_holders.add if single else _holders.discard)(me)
        if not _holders:
            _limit.close()
        return before
