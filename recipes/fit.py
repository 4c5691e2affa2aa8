"""Train a recipe."""

import logging
from collections.abc import Sequence

from lightning.pytorch.utilities.exceptions import MisconfigurationException

from recipes.run import supervision
from recipes.run.assembly import RecipeCLI


def fit(arguments: Sequence[str]) -> None:
    lightning_log = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    lightning_log.addFilter(lambda record: "Tip: " not in str(record.msg))  # advertisements
    try:
        with supervision.supervised():
            RecipeCLI(arguments).run()
    except MisconfigurationException as error:
        raise ValueError(str(error)) from error
