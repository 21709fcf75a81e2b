"""Functions from graph to graph. `order.py` lists them."""
