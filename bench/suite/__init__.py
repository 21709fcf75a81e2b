"""The sections of `make bench`, the results that they keep, and the tables that show them."""
