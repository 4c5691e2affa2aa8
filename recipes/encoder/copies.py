"""Choose between the student and the teacher, where another program's file holds both."""

import re
import warnings

from recipes.encoder.origins import Origin
from recipes.encoder.stored import Network
from toolkit.errors import BadValue

# Words in the names that programs give a moving average of their network.
_TEACHER = re.compile(r"teacher|momentum|target|encoder_k\b|(?<![a-z])ema(?![a-z])")


def choose_copy(
    prefixes: list[str], network: Network | None, origin: Origin
) -> tuple[str, Network | None]:
    """The prefix to take the backbone from, and which network that is if the file says so."""
    teachers = [prefix for prefix in prefixes if _TEACHER.search(prefix.lower())]
    students = [prefix for prefix in prefixes if prefix not in teachers]
    if network is None and teachers:
        network = _scored_by_its_paper(students[0], teachers[0], origin) if students else "teacher"
    if not (copies := teachers if network == "teacher" else students):
        raise BadValue(
            f"{origin.name} has this backbone as {prefixes[0]}*, and no {network}: unset network"
        )
    chosen, *others = copies
    if others:
        warnings.warn(
            f"{origin.name} holds this backbone {len(prefixes)} times: using {chosen}*, and not "
            f"{others[0]}*",
            stacklevel=1,
        )
    return chosen, network


def _scored_by_its_paper(student: str, teacher: str, origin: Origin) -> Network:
    if origin.is_dino:
        return "teacher"
    # A distillation's result is its student, whereas I-JEPA's is its target, and BYOL's is not.
    if re.search("teacher|target", teacher) and "online" not in student:
        raise BadValue(
            f"{origin.name} holds this backbone as {student}* and as {teacher}*: choose with "
            "network, which is student or teacher"
        )
    return "student"
