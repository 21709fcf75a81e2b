"""The exceptions that onnxc raises for a user's mistake."""


class Error(Exception):
    """The base of every onnxc exception."""


class ModelError(Error):
    """The model is unreadable, or breaks the ONNX specification."""


class UnsupportedError(Error):
    """The model is valid, but needs something that onnxc lacks."""


class InputError(Error, ValueError):
    """A call's inputs, or an option, do not fit the model."""


class ArtifactError(Error):
    """An artifact cannot be written, or is damaged, or cannot run here."""


class TargetError(Error):
    """The requested target or architecture is unknown, or cannot run here."""
