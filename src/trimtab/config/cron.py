"""Five-field cron lines, limited to what Kubeflow Pipelines and Argo read the same way."""

import re
from typing import NamedTuple, Self

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_VALUES = {
    "minute": {str(n): n for n in range(60)},
    "hour": {str(n): n for n in range(24)},
    "day": {str(n): n for n in range(1, 32)},
    "month": {name: n for n, month in enumerate(_MONTHS, start=1) for name in (month, str(n))},
    "weekday": {name: n for n, day in enumerate(_DAYS) for name in (day, str(n))},
}


class Cron(NamedTuple):
    minute: str
    hour: str
    day: str
    month: str
    weekday: str

    @classmethod
    def parse(cls, line: str) -> Self:
        if len(fields := line.lower().split()) != 5:
            raise ValueError('write five fields (minute, hour, day, month, weekday), such as "0 2 * * *"')
        for (name, known), field in zip(_VALUES.items(), fields, strict=True):
            if not all(_is_range(part, known) for part in field.split(",")):
                limits = f"{min(known.values())} to {max(known.values())}"
                raise ValueError(f"{field} is not a valid {name}: use *, or values and ranges from {limits}")
        return cls(*fields)

    def __str__(self) -> str:
        return " ".join(self)


def _is_range(part: str, known: dict[str, int]) -> bool:
    if not (match := re.fullmatch(r"(?:\*|0?(\w+)(?:-0?(\w+))?)(?:/[1-9]\d*)?", part)):
        return False
    ends = [known.get(end, -1) for end in match.groups() if end]
    return -1 not in ends and ends == sorted(ends)
