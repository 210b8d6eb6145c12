"""The call that this thread is making. Host code calls back into the runtime, whose services find it here."""

import threading
from collections.abc import Callable
from typing import Any


class _Call(threading.local):
    arguments: tuple[Any, ...] = ()
    sm_count: int = 0  # of a call that caps its grid
    failure: Exception | None = None  # of a service, which would lose its class on the way through the host code

    def __init__(self) -> None:
        # What the call has borrowed, and how to give it back. Whatever is left when it ends is given back then.
        self.borrowed: dict[Any, Callable[[], Any]] = {}

    def give_back(self) -> None:
        """Last borrowed, first returned: scratch is freed before its device stops being current."""
        while self.borrowed:
            self.borrowed.popitem()[1]()


CALL = _Call()
