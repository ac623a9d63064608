"""Put off Ctrl-C and SIGTERM until a run can stop in good order."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn, Self

import jax
from jax.experimental import multihost_utils

# JAX's protocol wants a count that rises by one at each call, throughout the process.
_polls = itertools.count()
_DEFAULT_HANDLERS = signal.SIG_DFL, signal.default_int_handler


class Interrupts(contextlib.ExitStack):
    """A context in which a signal is never lost. It takes effect at once, unless `deferred`.

    Python drops a `KeyboardInterrupt` that it raises inside a finaliser or a callback, and JAX
    runs many while it traces. So the signal is also noted, and raised again at the next chance.
    """

    def __init__(self) -> None:
        super().__init__()
        self._received, self._is_deferred = 0, False
        # `jax.distributed.initialize` takes SIGTERM over, and tells every process of it.
        self._jax_listens = (
            jax.distributed.is_initialized() and jax.config.jax_enable_preemption_service  # type: ignore[attr-defined]
        )

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in [signal.SIGINT] if self._jax_listens else [signal.SIGINT, signal.SIGTERM]:
                # A handler of the caller's own stays in charge.
                handler = signal.getsignal(number)
                if isinstance(outer := getattr(handler, "__self__", None), Interrupts):
                    outer.stop_if_received()
                if isinstance(outer, Interrupts) or handler in _DEFAULT_HANDLERS:
                    self.callback(signal.signal, number, signal.signal(number, self._note))
        self.push(self._raise_if_lost)
        return self

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Only note signals, for `poll`. A second Ctrl-C still takes effect at once."""
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False
        self.stop_if_received()

    def poll(self) -> int:
        """The signal received so far, or 0. Every process must call it equally often."""
        preempted = self._jax_listens and multihost_utils.reached_preemption_sync_point(
            next(_polls)
        )
        return self._received or (signal.SIGTERM if preempted else 0)

    def stop_if_received(self) -> None:
        if self._received:
            stop_for(self._received)

    def _note(self, number: int, frame: Any) -> None:
        is_repeated = self._received == signal.SIGINT == number
        self._received = self._received or number
        if is_repeated or not self._is_deferred:
            stop_for(number)

    def _raise_if_lost(self, kind: Any, error: Any, traceback: Any) -> None:
        if error is None:
            self.stop_if_received()


def stop_for(number: int) -> NoReturn:
    """Raise what the signal means: `KeyboardInterrupt`, or an exit with the shell's status."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
