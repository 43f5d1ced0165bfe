"""The errors that a model, file, option or input can cause."""


class Error(Exception):
    """Base of every error that a model, file, option or input can cause."""


class InputError(Error):
    """A bad call: the inputs do not fit the model."""


class UnsupportedError(Error):
    """A valid model that Tilewright cannot compile."""


class OptionError(Error):
    """An option that does not fit a model, in which there may be no fault."""


class UnsafeError(Error):
    """A model that could leak a file or answer wrongly in any engine, so none should be tried."""


class FallbackWarning(UserWarning):
    """A session or `torch.compile` has left what cannot be compiled to another engine."""
