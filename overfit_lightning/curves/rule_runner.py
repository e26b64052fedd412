"""Runs a stopping rule over checks, the same way for a live run and a recorded one."""

import copy
import math
from collections.abc import Callable
from dataclasses import is_dataclass

from overfit_lightning.curves.arguments import require_count
from overfit_lightning.curves.forecast import Forecast
from overfit_lightning.curves.history import Check, History, require_history
from overfit_lightning.curves.plan import Plan
from overfit_lightning.curves.rules import Rule

RuleLike = Rule | Callable[[History], bool | str | None]


class RuleRunner:
    """Adds to any rule what all share: the record, a warm-up, and a stop on non-finite values.

    Checks can cease to be comparable with later ones, as those of a warm-up do. They can then no
    longer be the best. The default rule starts again from there, and the others, whose
    definitions are published, go on as defined.

    Attributes:
        comparable_from: The first check that can be the best.
    """

    def __init__(
        self, rule: RuleLike | None, like: History, *, warmup: int = 0, check_finite: bool = True
    ) -> None:
        self.history = like.emptied()
        self.comparable_from = 0
        self._warmup, self._check_finite = warmup, check_finite
        self._rule = Forecast() if rule is None else rule
        self._start_rule()

    def catch_up(self, recorded: History, plan: Plan, comparable_from: int) -> None:
        """Show the rule the checks from before a resume."""
        for index in range(len(recorded)):
            if index == comparable_from:
                self.forget_earlier()
            self._append(recorded.check_at(index))
            if self.history.is_finite_at(-1):
                self._show(plan)

    def forget_earlier(self) -> None:
        """The checks so far are not comparable with those to come."""
        self.comparable_from = len(self.history)
        self.history.drop_best()
        if isinstance(self._rule, Forecast):
            self._start_rule()

    def add(self, check: Check, plan: Plan, must_wait: bool = False) -> str | None:
        """Record the next check, and give the reason to stop after it, if there is one.

        With ``must_wait``, only a value that is not finite can be one.
        """
        history = self.history
        if self._ends_warmup_behind(check):
            self.forget_earlier()
        self._append(check)
        if not history.is_finite_at(-1):
            if not self._check_finite:
                return None
            if math.isfinite(check.val):
                return "the loss is not finite"
            return f"{history.name} is not finite ({check.val})"
        if must_wait:
            self._show(plan)
            return None
        if isinstance(self._rule, Rule):
            answer: bool | str | None = self._rule.reason_to_stop(self._seen, self._rest_of(plan))
        else:
            answer = self._rule(self._seen)
        if not answer or len(history) <= self._warmup:
            return None
        return answer if isinstance(answer, str) else f"{describe_rule(self._rule)} said to stop"

    def _show(self, plan: Plan) -> None:
        """Let the rule see the latest check, with no use for its answer."""
        if isinstance(self._rule, Rule):
            self._rule.recall(self._seen, self._rest_of(plan))
        else:
            self._rule(self._seen)

    def _ends_warmup_behind(self, check: Check) -> bool:
        """Whether this is a finite check after the warm-up, and the best still lies inside it."""
        history, best = self.history, self.history.best_index
        if best is None or not best < self._warmup <= len(history):
            return False
        return check.is_finite and history.sign * check.val >= history.sign * history.val[best]

    def _start_rule(self) -> None:
        # What the rule is shown, which keeps a best of its own.
        self._seen, self._start = self.history.emptied(), len(self.history)
        self._rest: tuple[Plan, Plan] | None = None
        if isinstance(self._rule, Rule):
            self._rule = copy.deepcopy(self._rule)
            self._rule.start()

    def _append(self, check: Check) -> None:
        self.history.append(check)
        self._seen.train_source = self.history.train_source
        self._seen.append(check)

    def _rest_of(self, plan: Plan) -> Plan:
        if self._rest is None or self._rest[0] is not plan:
            self._rest = plan, plan.after(self._start) if self._start else plan
        return self._rest[1]


def replay(
    history: History,
    rule: RuleLike | None = None,
    *,
    budget: int | None = None,
    plan: Plan | None = None,
    warmup: int = 0,
    check_finite: bool = True,
) -> int:
    """The index of the last check that a run under ``rule`` would have trained.

    Args:
        history: A recorded run.
        rule: As for ``DivergenceEarlyStopping``; ``None`` is the default rule.
        budget: The checks that were planned, or ``None`` if the rule is not to know.
        plan: Instead of ``budget``: that and the learning rates, such as a stopper's ``plan``.
        warmup: The first checks, during which the rule cannot stop the run.
        check_finite: Stop at a value that is not finite.

    Example:
        >>> from overfit_lightning.rules import Patience
        >>> replay(History(val=[3, 2, 2.5, 2.6, 1]), Patience(2))
        3
    """
    require_history(history)
    require_rule(rule)
    require_count("warmup", warmup, minimum=0)
    if plan is not None and budget is not None:
        raise ValueError("Pass `budget` or `plan`, not both: a plan has its own budget.")
    plan = plan or Plan(budget)
    if not history:
        raise ValueError("The history has no validation checks to replay.")
    rule = Forecast() if rule is None else rule
    last = min(len(history), plan.budget or len(history)) - 1
    if type(rule) is Forecast and not warmup and all(map(history.is_finite_at, range(last + 1))):
        stop = rule.first_stop(history.until(last), plan)
        return last if stop is None else stop
    runner = RuleRunner(rule, history, warmup=warmup, check_finite=check_finite)
    stops = (index for index in range(last + 1) if runner.add(history.check_at(index), plan))
    return next(stops, last)


def require_rule(rule: object) -> None:
    is_function = callable(rule) and not isinstance(rule, type)
    if not (rule is None or isinstance(rule, Rule) or is_function):
        raise TypeError(
            f"`rule` must be a rule such as Patience(10), or a function of a History, got {rule!r}."
        )


def describe_rule(rule: RuleLike | None) -> str:
    """A description that is the same in every process, which a plain repr is not."""
    if rule is None or is_dataclass(rule):
        return repr(rule)
    return getattr(rule, "__name__", type(rule).__name__)
