"""Strings in native code: the table that gives them handles, and the operators that read them."""
