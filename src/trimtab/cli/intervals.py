"""Show a figure with its confidence interval."""

from trimtab.cli.output import Result, cell


def interval(estimate: Result | None) -> str:
    return with_bounds(estimate["value"], estimate["low"], estimate["high"]) if estimate else ""


def with_bounds(value: float | None, low: float | None, high: float | None) -> str:
    return cell(value) if low is None else f"{cell(value)} ({cell(low)} to {cell(high)})"
