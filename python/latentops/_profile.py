"""The profiler."""

import operator
import os
from types import TracebackType
from typing import Literal, NamedTuple

from latentops import _native


class ProfiledCall(NamedTuple):
    """One call. Times are in seconds, and a figure that could not be measured is 0."""

    op: str
    kernel: str
    tensors: dict[str, tuple[str, tuple[int, ...]]]  # each argument's type and shape
    device: str
    threads: int
    start: float
    seconds: float
    idle_before: float
    bytes: float
    operations: float
    bandwidth: float  # this machine's bytes a second, for such a call
    peak: float  # and its operations a second
    share: float
    share_of: Literal["bandwidth", "peak"]
    instructions_per_cycle: float


class Profile:
    """Records every thread's calls of operators, inside a `with` block."""

    def __init__(self, max_calls: int = _native.STANDARD_CALLS) -> None:
        expected = f"[profile] max_calls: expected an integer from 1 to {_native.MOST_CALLS}"
        if isinstance(max_calls, bool) or not hasattr(max_calls, "__index__"):
            raise TypeError(f"{expected}, got {type(max_calls).__name__}")
        if not 1 <= max_calls <= _native.MOST_CALLS:
            raise ValueError(f"{expected}, got {max_calls}")
        self._max_calls = operator.index(max_calls)
        self._started: _native.Profile | None = None

    def __enter__(self) -> "Profile":
        if self._started is not None:
            raise RuntimeError("[profile] has been used; make another")
        self._started = _native.Profile(self._max_calls)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._log.stop()

    @property
    def _log(self) -> _native.Profile:
        if self._started is None:
            raise RuntimeError("[profile] has not been started; use it in a `with` statement")
        return self._started

    @property
    def calls(self) -> list[ProfiledCall]:
        """The calls that were kept, in order."""
        return [ProfiledCall(*fields) for fields in self._log.calls()]

    @property
    def dropped(self) -> int:
        """How many calls came after the first `max_calls`."""
        return self._log.dropped()

    def table(self, *, each_call: bool = False) -> str:
        """Return a line for each kind of call, the costliest first; or for each call, in order."""
        return self._log.table(bool(each_call))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome trace JSON, for Perfetto."""
        self._log.save(os.fsencode(path))

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw a roofline, in the format of the path's suffix. It needs matplotlib."""
        from latentops._roofline import draw

        draw(self.calls, path)


def profile(*, max_calls: int = _native.STANDARD_CALLS) -> Profile:
    """Return a profile for a `with` statement. It only counts calls past `max_calls`."""
    return Profile(max_calls)
