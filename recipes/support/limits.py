"""The largest sizes that the recipes take. Anything past them is a typo, and an error at once."""

from toolkit.errors import BadValue

MAX_SIDE = 4096  # of an input or a view
MAX_VIEWS = 256  # of each image
MAX_CHANNELS = 32
MAX_PIXELS, MAX_PHOTO_PIXELS = 80_000_000, 256_000_000  # of a file; of a JPEG, HEIC or AVIF
MAX_FILE_VALUES = 1 << 29  # in all bands of a TIFF
MAX_BATCH_VALUES = 1 << 33  # in all views of one process's batch
MAX_PROCESSES = 256  # on one machine: devices, or each one's workers
MAX_WIDTH, MAX_DEPTH, MAX_PROTOTYPES = 32_768, 256, 1 << 20  # of a method's heads
MAX_CONFIG_BYTES, MAX_CONFIG_VALUES = 1 << 18, 100_000


def check_sizes(limit: int, **settings: int) -> None:
    for name, value in settings.items():
        if not 0 < value <= limit:
            raise BadValue(f"{name} must be positive and at most {limit:,}, got {value:,}")


def check_settings(*rows: tuple[str, object, bool, str]) -> None:
    """Check rows of a name, its value, whether that is valid, and what it must be."""
    for name, value, valid, expected in rows:
        if not valid:
            raise BadValue(f"{name} must be {expected}, got {value!r}")
