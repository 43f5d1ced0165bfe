"""Stop strings, in text that comes piece by piece."""

from collections.abc import Iterable, Iterator, Sequence

from tilewright.errors import InputError


def checked_stops(stop: object) -> tuple[str, ...]:
    stops = () if stop is None else stop if isinstance(stop, list | tuple) else (stop,)
    if not all(isinstance(x, str) and x for x in stops):
        raise InputError(f"stop must be a string or a list of them, none empty, not {stop!r:.80}")
    return tuple(stops)


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first stop string. What may be the start of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(x) for x in stops if x in held]:
            held = held[: min(found)]
            break
        starts = (i for i in range(len(held)) if any(x.startswith(held[i:]) for x in stops))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
