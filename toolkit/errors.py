"""The errors that we raise on purpose. Each is also the built-in error that it stands for."""

# Marks the note that says what to do about torch's own error.
OUT_OF_MEMORY = "ran out of memory"


class Refusal(Exception):
    """An error that names its cause in a sentence. The command prints it with no traceback."""


class BadValue(Refusal, ValueError):
    """A wrong setting, or wrong content in a file."""


class BadType(Refusal, TypeError):
    """An argument of the wrong kind."""


class Unsupported(Refusal, RuntimeError):
    """Tensors that an optimizer or its backend cannot update."""


class MismatchedWeights(BadValue, RuntimeError):
    """Stored weights that are another model's."""


class NonFiniteStep(Refusal, FloatingPointError):
    """NaN or infinity in a loss or a gradient."""


class RunDiverged(Refusal, FloatingPointError):
    """Trouble in training that going back to good weights has not ended."""


class MissingPackage(Refusal, ModuleNotFoundError):
    """An extra that is not installed."""


class FileProblem(Refusal, OSError):
    """A file that cannot be read, written or fetched."""


class MissingFile(FileProblem, FileNotFoundError):
    """A file or folder that is not there."""


class ExistingFile(FileProblem, FileExistsError):
    """A file that would be overwritten."""


class FolderInUse(FileProblem, BlockingIOError):
    """A run's folder, or another output, that a command is still writing."""


class LostProcess(Refusal, ChildProcessError):
    """The error for a data worker or another rank that has died."""
