"""An argument parser whose flags give back the positionals that they swallow."""

import argparse
import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from packmul._cli.text import printable

# A flag may be cut short. Where that could mean several, these give way, and the later ones first.
_YIELDING = ("--revision", "--encoding", "--effort", "--device", "--draft")


class Claim(enum.Enum):
    """A flag's claim on a word that follows it."""

    NONE = enum.auto()  # it is no value for this flag
    WEAK = enum.auto()  # it could as well be a name
    FIRM = enum.auto()


@dataclass
class _Run:
    """Words in a row. The flag, if they follow one, keeps the first `kept`."""

    flag: argparse.Action | None
    words: list[str]
    kept: int


class _Record(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        words = [values] if isinstance(values, str) else list(values or ())
        namespace.runs.append(_Run(self, words, len(words)) if flag else _Run(None, words, 0))


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._places: list[argparse.Action] = []
        self._claims: dict[argparse.Action, Callable[[str], Claim]] = {}

    def add_positional(self, name: str, metavar: str, help: str, several: bool = False) -> None:
        """With `several`, it must be the only one."""
        action = self.add_argument(name, metavar=metavar, help=help, action=_Record)
        action.nargs, action.required = "+" if several else None, False
        self._places.append(action)

    def add_greedy(self, flag: str, claim: Callable[[str], Claim], **options: Any) -> None:
        """A flag with no fixed number of values. They are gathered in a list."""
        self._claims[self.add_argument(flag, action=_Record, **options)] = claim

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}; see --help\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self._places:
            return super().parse_known_args(args, namespace)
        found, extras = super().parse_known_args(args, argparse.Namespace(runs=[]))
        runs: list[_Run] = vars(found).pop("runs")
        several = self._places[-1].nargs == "+"
        if several and not any(word.startswith("-") for word in extras):
            runs, extras = [*runs, _Run(None, extras, 0)], []
        self._give_back(runs, several)

        words = [word for run in runs for word in run.words[run.kept :]]
        if missing := [str(place.metavar) for place in self._places[len(words) :]]:
            self.error(f"the following arguments are required: {', '.join(missing)}")
        for i, place in enumerate(self._places):
            # As a path, an unset shell variable would be the current folder.
            if not all(words if several else [words[i]]):
                self.error(f"{place.metavar} is empty")
            setattr(found, place.dest, words if several else words[i])
        for run in runs:
            if run.flag:
                earlier = getattr(found, run.flag.dest) or []
                setattr(found, run.flag.dest, earlier + run.words[: run.kept])
        return found, extras

    def _get_option_tuples(self, option_string: str) -> Any:
        matches = super()._get_option_tuples(option_string)
        ranks = [_YIELDING.index(match[1]) if match[1] in _YIELDING else -1 for match in matches]
        return [match for match, rank in zip(matches, ranks, strict=True) if rank == min(ranks)]

    def _give_back(self, runs: list[_Run], several: bool) -> None:
        """First the words that can't be a flag's, and then, only if need be, those that could."""

        def missing() -> int:
            return len(self._places) - sum(len(run.words) - run.kept for run in runs)

        def spare(run: _Run) -> list[Claim]:
            if run.flag is None:
                return []
            return list(map(self._claims[run.flag], run.words[run.flag.nargs == "+" : run.kept]))

        for run in reversed(runs):
            while Claim.NONE in spare(run) and (several or missing() > 0):
                if spare(run)[-1] is Claim.FIRM:
                    break
                run.kept -= 1
        for run in reversed(runs):
            while spare(run)[-1:] == [Claim.WEAK] and missing() > 0:
                run.kept -= 1
