"""The policy for each step. It sees only what all ranks have alike, so they decide alike.

An outlier is skipped. When outliers go on, either the weights or the data are at fault, and a
*check* tells which: the good copy is put in place for a few batches, which are not trained on.

- The copy finds them normal, and the weights still do not: the run goes back to the copy.
- The copy finds them outliers too: the data has changed, and nobody knows for how long. A *trial*
  learns it with clipped gradients. Checks go on, and undo the trial if the old data returns.

Trouble that comes again after going back is the run's own, and so is that which follows an
unfreezing. Runs often recover from it, as from a restart of the lr, so it may *pass*, with
clipped gradients. If the run does not recover, it stops.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, NamedTuple

from toolkit.callbacks.gradients.history import RECENT, WINDOW, History, Rise, Verdict
from toolkit.callbacks.gradients.reading import Reading
from toolkit.callbacks.spikes.copies import Copies

Action = Literal["skip", "admit", "trial", "pass", "accept", "rollback", "stop"]

_PROOF = 10  # normal steps after a copy, before it counts as good
_CALM = 0.5  # the score below which trouble is over; at 1, it would flicker
_HOPELESS = 50  # severe steps in a pass
_HABIT = 3  # times that outliers come and go, within two windows, before they count as data
_MAX_ADMITTED = math.log(10)  # how far their gradient's norm may be past its limit
_CONTEST = 10  # times the margin, for a loss that is no measure of progress
_CHECK_EVERY = 8  # steps at first, and later a quarter of the trouble's age


class Limits(NamedTuple):
    """The arguments of SpikeGuard."""

    sigmas: float
    patience: int
    copy_every_n_steps: int
    trial_steps: int
    max_rollbacks: int


class Decision(NamedTuple):
    verdict: Verdict
    history: History  # which gave the verdict
    drops: bool = False
    clips: bool = False
    news: Action | None = None


@dataclass
class Course:
    """The run's standing. A step, here, is all that the optimizers do with one batch."""

    phase: Literal["training", "trial", "pass"] = "training"
    age: int = 0  # of the trouble, in steps
    next_check: int = 0  # as an age
    scores: list[float] = field(default_factory=list)  # of the latest bad steps in a row
    severe: int = 0  # steps in a row, or in all of a pass
    recovered: int = 0  # normal steps in a row, in a pass
    is_check_due: bool = False  # it waits for the next batch, so that a validation sees the run
    checked: int | None = None  # normal batches in the check, if one is under way
    is_copy_cleared: bool = False  # by the check before this step
    copy_score: float = 0.0  # of its loss, in the last check that it failed
    is_parked: bool = False
    starts_afresh: bool = False
    since_copy: int = 0  # normal steps
    has_candidate: bool = False  # the spare copy is waiting for its proof
    rollbacks: int = 0  # to the present good copy
    episodes: list[int] = field(default_factory=list)  # normal steps since outliers came and went

    @property
    def is_calm(self) -> bool:
        return self.phase == "training" and not self.age

    @property
    def needs_spare(self) -> bool:
        is_checking = self.checked is not None or self.is_copy_cleared
        return self.has_candidate or self.is_parked or is_checking


class Policy:
    """Decides on each optimizer step, and moves between the copies once the batch is over."""

    def __init__(self, limits: Limits, copies: Copies, tell: Callable[[Action], None]) -> None:
        self.limits, self.copies, self.tell = limits, copies, tell
        self.course = Course()
        self._decisions: list[Decision] = []

    def before_step(self) -> bool:
        """Put the weights in place that the next step is for. Return whether they are others."""
        if self.course.starts_afresh and self.course.is_calm:
            self.course = Course()
            self.copies.histories.clear()
            self.copies.keep("good")
        course = self.course
        was_parked, is_check_due = course.is_parked, course.is_check_due
        course.is_parked = course.is_check_due = course.starts_afresh = False
        if was_parked:
            self.copies.restore("spare")
        if is_check_due:
            self.copies.keep("spare")
            self.copies.restore("good")
            course.checked = 0
        return was_parked or is_check_due

    # One optimizer step

    def decide(self, index: int, reading: Reading) -> Decision:
        course, live = self.course, self.copies.histories[index]
        is_on_trial = course.phase != "training" and course.checked is None
        history = self.copies.kept["good"].histories[index] if is_on_trial else live
        verdict = self._judge(history, reading)
        if reading.is_scalers_overflow:
            verdict = verdict._replace(log_norm=Rise())
        decision = Decision(verdict, history)
        if reading.is_scalers_overflow and (is_on_trial or verdict.score <= 1):
            return decision  # the scaler skips it, and it tells us nothing
        if reading.loss is None and not reading.norm:  # as where training_step returned None
            return decision

        if course.checked is not None or any(earlier.drops for earlier in self._decisions):
            decision = decision._replace(drops=True)
        elif is_on_trial and reading.is_finite:
            decision = decision._replace(clips=True)
        elif verdict.score > (1 if course.is_calm else _CALM):
            if self._is_a_habit(reading, verdict):
                decision = decision._replace(clips=True, news="admit")
            else:
                decision = decision._replace(drops=True, news="skip")
        if not decision.drops:
            live.add(reading, self._judge(live, reading) if is_on_trial else verdict)
        self._decisions.append(decision)
        return decision

    def _judge(self, history: History, reading: Reading) -> Verdict:
        verdict = history.judge(reading, self.limits.sigmas)
        if sum(bool(one.losses) for one in self.copies.histories.values()) < 2:
            return verdict
        # Optimizers with losses of their own may play against each other, as a GAN's do.
        return verdict._replace(loss=verdict.loss._replace(margin=_CONTEST * verdict.loss.margin))

    def _is_a_habit(self, reading: Reading, verdict: Verdict) -> bool:
        """Whether an outlier is part of the data by now. In the history, it widens the margins."""
        norm = verdict.log_norm
        is_near = reading.is_finite and norm.value < norm.usual + norm.margin + _MAX_ADMITTED
        return is_near and self.course.is_calm and len(self.course.episodes) >= _HABIT

    def _is_severe(self, decision: Decision) -> bool:
        """Whether a step gives up half of what the run has gained, or lies very far out."""
        loss = decision.verdict.loss
        if not decision.verdict.is_finite:
            return True
        half_the_gain = (decision.history.worst_loss - loss.usual) / 2 / loss.margin
        return loss.score > max(1, min(half_the_gain, 30))

    # After the batch

    def after_step(self) -> None:
        decisions, self._decisions = self._decisions, []
        if not decisions:
            return
        worst, course = max(decisions, key=lambda one: one.verdict.score), self.course
        if any(one.news == "admit" for one in decisions):
            course.episodes = []
        if course.checked is not None:
            self._after_check(worst.verdict)
        elif course.phase == "trial":
            self._after_trial_step(worst)
        elif course.phase == "pass":
            self._after_passing_step(worst)
        elif any(one.drops for one in decisions):
            self._after_outlier(worst)
        else:
            self._after_normal_step()

    def _after_normal_step(self) -> None:
        if not self.course.is_calm:
            self._calm_down(as_episode=True)
        course, interval = self.course, self.limits.copy_every_n_steps
        course.episodes = [age + 1 for age in course.episodes if age < 2 * WINDOW]
        course.since_copy += 1
        self.copies.complete_good_history()
        if course.has_candidate and course.since_copy >= min(_PROOF, interval):
            self.copies.trust_spare()
            course.has_candidate, course.rollbacks = False, 0
        if course.since_copy >= interval:
            self.copies.keep("spare")
            course.has_candidate, course.since_copy = True, 0

    def _after_outlier(self, worst: Decision) -> None:
        course, limits = self.course, self.limits
        self._note(worst, worst.verdict.score)
        if course.is_copy_cleared:
            self._blame_the_weights()
        elif course.age >= limits.trial_steps + limits.patience:
            self._stop()  # as nothing has been finite, or a trial would have begun
        elif course.age < max(course.next_check, limits.patience):
            return
        elif worst.history.is_unfreezing and worst.verdict.is_finite:
            self._begin("pass")
        else:
            self._plan_check()

    def _after_trial_step(self, worst: Decision) -> None:
        course = self.course
        self._note(worst, worst.verdict.loss.score if worst.verdict.is_finite else math.inf)
        if course.age < self.limits.trial_steps:
            if course.age >= course.next_check:
                self._plan_check()
        elif course.severe and min(course.scores) > 2 * course.copy_score + 1:
            self._stop()  # as the trial does worse on the new data than the copy
        else:
            self._accept()

    def _after_passing_step(self, worst: Decision) -> None:
        course = self.course
        self._note(worst, worst.verdict.score)
        course.recovered = course.recovered + 1 if worst.verdict.loss.score <= _CALM else 0
        if course.severe >= _HOPELESS or course.scores == [math.inf] * self.limits.patience:
            if course.rollbacks:
                self._stop()
            self.copies.keep("spare")  # to tell how it differs
            self._go_back()
        elif course.recovered >= RECENT or course.age >= self.limits.trial_steps:
            self._accept()

    def _note(self, worst: Decision, score: float) -> None:
        course = self.course
        course.age += 1
        if self._is_severe(worst):
            course.severe += 1
        elif course.phase != "pass":
            course.severe = 0
        course.scores = [*course.scores, score][-self.limits.patience :]

    def _plan_check(self) -> None:
        self._give_up_candidate()
        self.course.is_check_due = True

    def _give_up_candidate(self) -> None:
        """Free the spare copy. It is in doubt now, and is made again at the next normal step."""
        if (course := self.course).has_candidate:
            course.has_candidate, course.since_copy = False, self.limits.copy_every_n_steps

    def _after_check(self, verdict: Verdict) -> None:
        course, copies = self.course, self.copies
        assert course.checked is not None
        course.age += 1
        if verdict.score <= _CALM:
            course.checked += 1
            if course.checked < self.limits.patience:
                return
            if course.phase == "trial":
                copies.restore("good")
                self.tell("rollback")
                self._calm_down(as_episode=True)
            else:  # the outliers may just have ended, which the next step shows
                copies.restore("spare")
                course.checked, course.is_copy_cleared = None, True
            return

        course.checked, course.next_check = None, course.age + max(_CHECK_EVERY, course.age // 4)
        if verdict.is_finite:
            course.copy_score = max(verdict.loss.score, 0)
        if course.phase == "trial" or not verdict.is_finite:
            copies.restore("spare")
            return
        is_no_worse = fmean(course.scores) <= 2 * verdict.score
        if is_no_worse and not copies.grown_weights():  # so the steps since the copy are not lost
            copies.restore("spare")
            copies.trust_spare()
            course.rollbacks = 0
        else:
            copies.restore("good")
            self.tell("rollback")
        self._begin("trial")

    def _blame_the_weights(self) -> None:
        # Going back costs little, so it is tried more often for what would do much harm.
        tries = self.limits.max_rollbacks if self.course.severe else 1
        if self.course.rollbacks < tries:
            self._go_back()
        else:
            self._begin("pass")

    def _go_back(self) -> None:
        self.copies.restore("good")
        self.tell("rollback")
        self.course.rollbacks, self.course.since_copy = self.course.rollbacks + 1, 0
        self._calm_down()

    def _begin(self, phase: Literal["trial", "pass"]) -> None:
        old = self.course
        self.course = Course(phase, 0, _CHECK_EVERY, copy_score=old.copy_score)
        self.course.rollbacks, self.course.episodes = old.rollbacks, old.episodes
        self.copies.histories.clear()  # so that what comes now will be the usual
        self.tell(phase)

    def _accept(self) -> None:
        self.course = Course(episodes=self.course.episodes)
        self.copies.keep("good")
        self.tell("accept")

    def _calm_down(self, as_episode: bool = False) -> None:
        old = self.course
        self.course = Course(
            since_copy=old.since_copy,
            has_candidate=old.has_candidate,
            rollbacks=old.rollbacks,
            episodes=[*old.episodes, 0] if as_episode else old.episodes,
        )

    def _stop(self) -> None:
        self.copies.keep("spare")  # to tell how it differs
        self.copies.restore("good")
        self.tell("stop")  # which raises

    # A fit that ends in the middle of trouble

    def park(self) -> bool:
        """Put the good copy in place of weights that are ruined. Return whether there were any.

        They are set aside, so that a resume goes on from them as the unbroken run does.
        """
        course = self.course
        if not course.severe or course.recovered or course.is_parked or course.checked is not None:
            return False
        # One outlier is more likely a bad batch.
        if course.severe < self.limits.patience and not self.copies.grown_weights(live=True):
            return False
        self._give_up_candidate()
        self.copies.keep("spare")
        self.copies.restore("good")
        course.is_parked = True
        return True
