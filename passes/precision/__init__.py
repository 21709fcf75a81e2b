"""The parts of the pass `reduce-precision`."""
