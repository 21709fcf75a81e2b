"""How to add each operator to a random graph.

A recipe need not always be right, since what ONNX Runtime refuses is left out. But it must avoid
what ONNX Runtime accepts although the specification does not define it.
"""

from fuzz.recipes import control_flow, elementwise, layers, movement, reductions  # noqa: F401
from fuzz.recipes.book import RECIPES

__all__ = ["RECIPES"]
