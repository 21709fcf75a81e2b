"""The time and memory of each model's first compile."""

from functools import partial

from suite.workbench import Items, Workbench

USES = ("suite/workbench.py",)


def items(bench: Workbench) -> Items:
    return {name: partial(bench.compile, name) for name in bench.names}
