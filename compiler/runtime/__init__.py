"""Loading and calling artifacts. This needs only NumPy and llvmlite."""
