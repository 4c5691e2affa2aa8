"""Lightning's messages from rank zero, for code that must not wait seconds for its import."""


def rank_zero_info(message: str) -> None:
    from lightning.pytorch import utilities

    utilities.rank_zero_info(message)


def rank_zero_warn(message: str) -> None:
    from lightning.pytorch import utilities

    utilities.rank_zero_warn(message, stacklevel=5)
