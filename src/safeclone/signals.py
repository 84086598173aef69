"""Names and units of states and actions, which label columns, plots and C headers."""

from collections.abc import Sequence
from dataclasses import dataclass

from safeclone.errors import InputError


@dataclass(frozen=True)
class Signal:
    """One entry of a state or action vector."""

    name: str
    unit: str = ""


def as_signals(given: Sequence[str | Signal], count: int, kind: str) -> tuple[Signal, ...]:
    """Exactly `count` distinct signals; numbered ones (`state_0`, ...) if none are given."""
    signals = tuple(Signal(item) if isinstance(item, str) else item for item in given)
    signals = signals or tuple(Signal(f"{kind}_{index}") for index in range(count))
    names = [signal.name for signal in signals]
    if len(names) != count:
        raise InputError(f"The {kind} has {count} entries but {len(names)} names: {names}.")
    if len({name.casefold() for name in names}) != count:
        raise InputError(f"The {kind} names must differ by more than letter case: {names}.")
    return signals
