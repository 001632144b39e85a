"""A request to stop the job. Any rank may get one, and the heartbeats tell the others its cause."""

import threading


class StopRequest:
    """A cause completes "stopped by ...": a signal's name, or "the file F"."""

    def __init__(self) -> None:
        self.own: str | None = None  # What this rank was sent.
        self.cause: str | None = None  # The first that any rank was sent, as far as it knows.
        self._known = threading.Event()

    def request(self, cause: str) -> None:
        self.own = self.own or cause
        self.learn(cause)

    def learn(self, cause: str) -> None:
        self.cause = self.cause or cause
        self._known.set()

    def wait(self) -> str:
        self._known.wait()
        assert self.cause is not None
        return self.cause
