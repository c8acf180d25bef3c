"""What today's document has lost of the release's. Whatever it has gained is no loss."""

import math

# Lists under these keys are sets of alternatives.
_ALTERNATIVES = ("accepts", "anyOf", "oneOf", "enum", "bases")
# For each limit, the direction in which it may move.
_LIMITS = {
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), -1),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), 1),
}


def losses(released, now, *, tolerance=0.0):
    """A line for each. `tolerance` is for computed numbers, which each processor rounds its own way."""
    return list(_losses(released, now, tolerance, ""))


def _losses(released, now, tolerance, at):
    if isinstance(released, dict) and isinstance(now, dict):
        yield from _narrowings(released, now, at)
        for key, was in released.items():
            # A value that is no longer held to a list may still be all that it could be.
            if key == "required" or key in _LIMITS or (key == "enum" and key not in now):
                continue
            if key not in now:
                yield f"{at}/{key} is gone"
            elif key in _ALTERNATIVES:
                unmatched = (one for one in was if all(losses(one, other) for other in now[key]))
                yield from (f"{at}/{key} has lost {one!r}" for one in unmatched)
            else:
                yield from _losses(was, now[key], tolerance, f"{at}/{key}")
    elif isinstance(released, list) and isinstance(now, list) and len(released) == len(now):
        for index, pair in enumerate(zip(released, now, strict=True)):
            yield from _losses(*pair, tolerance, f"{at}/{index}")
    elif not _is_same(released, now, tolerance):
        yield f"{at} was {released!r}, and is {now!r}"


def _narrowings(released, now, at):
    for name in sorted({*now.get("required", ())} - {*released.get("required", ())}):
        yield f"{at} now requires {name}"
    for key, outward in _LIMITS.items():
        if key in now and outward * now[key] < outward * released.get(key, outward * math.inf):
            yield f"{at}/{key} has narrowed to {now[key]}"


def _is_same(released, now, tolerance):
    if {type(released), type(now)} <= {int, float}:
        return math.isclose(released, now, rel_tol=tolerance, abs_tol=tolerance)
    return type(released) is type(now) and released == now


def shape_of(document):
    """Each value's type in its place, for documents that hold times and dates."""
    if isinstance(document, dict):
        return {key: shape_of(value) for key, value in document.items()}
    if isinstance(document, list):
        return [shape_of(value) for value in document[:1]]
    return "number" if type(document) in (int, float) else type(document).__name__
