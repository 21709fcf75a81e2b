"""The intermediate representation: graphs of operators and primitives."""
