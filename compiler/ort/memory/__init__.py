"""Where the tensors of values and bindings lie: on the host, or on a GPU."""
