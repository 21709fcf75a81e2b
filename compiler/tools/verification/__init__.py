"""Find the stage of compilation that changes a model's results."""
