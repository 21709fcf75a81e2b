"""Operator definitions, one family to a file. The registry imports every file here."""
