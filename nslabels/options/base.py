"""How an option is declared and checked, and how a class of options becomes a public function."""

import inspect
import math
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import wraps
from types import UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    Protocol,
    Self,
    Union,
    get_args,
    get_origin,
    overload,
)

from nslabels.errors import NslabelsError, listing, require
from nslabels.progress import Callback, NotebookProgress

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Option:
    """What is known of an option besides its name, type and default. It goes in the field's `Annotated` type."""

    help: str
    group: str | None = None  # its panel in `--help`
    min: float | None = None
    max: float | None = None
    above: float | None = None
    below: float | None = None
    flags: tuple[str, ...] = ()  # its spellings on the command line, if not just its name with dashes
    metavar: str | None = None
    only: Literal["python", "cli"] | None = None
    cli_default: object = None  # what the command line passes when it is left out, if not the Python default
    incidental: bool = False  # it has no bearing on the result, so a stopped job may resume with another value

    @property
    def range(self) -> str:
        """The allowed numbers, in words. It is empty if any will do."""
        if self.min is not None and self.max is not None:
            return f"from {self.min:,} to {self.max:,}"
        bounds = {"at least": self.min, "above": self.above, "at most": self.max, "below": self.below}
        return " and ".join(f"{word} {bound:,}" for word, bound in bounds.items() if bound is not None)

    def allows(self, number: float) -> bool:
        return (
            math.isfinite(number)
            and (self.min is None or number >= self.min)
            and (self.max is None or number <= self.max)
            and (self.above is None or number > self.above)
            and (self.below is None or number < self.below)
        )


@dataclass(frozen=True)
class Declaration:
    """One field of a class of options."""

    name: str
    type: Any
    default: Any  # `MISSING` if it is required
    positional: bool
    option: Option

    @property
    def kinds(self) -> tuple[Any, ...]:
        """The members of its type, if that is a union."""
        return get_args(self.type) if get_origin(self.type) in (Union, UnionType) else (self.type,)

    @property
    def item_kind(self) -> Any:
        """The type of each value, for an option that can be given several times. Otherwise it is None."""
        return next((get_args(kind)[0] for kind in self.kinds if get_origin(kind) is Sequence), None)

    @property
    def choices(self) -> list[str]:
        return [word for kind in self.kinds if get_origin(kind) is Literal for word in get_args(kind)]

    @property
    def flag(self) -> str:
        return "--" + self.name.rstrip("_").replace("_", "-")

    @property
    def help(self) -> str:
        """Its help, followed by its default unless that is obvious or the help has it."""
        default = self.default
        obvious = default in (MISSING, None, ()) or isinstance(default, bool)
        if obvious or "Default" in self.option.help:
            return self.option.help
        return f"{self.option.help} Default: {f'{default:g}' if isinstance(default, float) else default}."

    def checked(self, value: Any) -> object:
        """Return `value` in Python's own types, with several values as a tuple. A bad one raises an error."""
        if self.item_kind is None:
            return self._checked_item(value)
        if value is None:
            return ()
        several = isinstance(value, Iterable) and not isinstance(value, str)
        return tuple(map(self._checked_item, value if several else [value]))

    def _checked_item(self, value: Any) -> object:
        kinds = self.kinds if self.item_kind is None else get_args(self.item_kind) or (self.item_kind,)
        if Any in kinds or self.option.only == "python" or (value is None and type(None) in kinds):
            return value
        if isinstance(value, str) and (str in kinds or value in self.choices):
            return value
        if isinstance(value, os.PathLike) and str in kinds:
            return os.fspath(value)
        if bool in kinds and not isinstance(value, Iterable) and value in (True, False):
            return bool(value)
        if isinstance(value, numbers.Real) and not isinstance(value, bool) and self.option.allows(float(value)):
            if float in kinds:
                return float(value)
            if int in kinds and value % 1 == 0:
                return math.floor(value)
        name = self.name.upper() if self.positional else self.flag
        raise NslabelsError(f"{name} must be {self._expected(kinds, value)}, not {value!r}.")

    def _expected(self, kinds: tuple[Any, ...], value: object) -> str:
        words = {bool: "true or false", str: "text", int: "a whole number", float: "a finite number"}
        if self.option.range and not self.choices and type(value) in (int, *kinds):
            return self.option.range  # the type is right, so only the range needs saying
        expected = [words[kind] for kind in kinds if kind in words]
        if self.option.range:
            expected[-1] += f" {self.option.range}"
        if self.choices:
            expected.append(f"one of {listing(self.choices)}" if len(self.choices) > 1 else self.choices[0])
        return " or ".join(expected)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options that every command has. A subclass's docstring is its command's help."""

    examples: ClassVar[tuple[str, ...]] = ()
    group_titles: ClassVar[dict[str, str]] = {}  # for groups that need another title in this command

    store: Annotated[
        Location | None,
        Option("A folder or s3://. Default: $NSLABELS_STORE, else ./nslabels.db.", metavar="URI", incidental=True),
    ] = None
    progress: Annotated[
        Callback | None,
        Option(
            "Called with each `Progress` and `Notice`. Default: in a notebook they are printed.",
            only="python",
            incidental=True,
        ),
    ] = None

    def __post_init__(self) -> None:
        for declared in declarations(type(self)):
            object.__setattr__(self, declared.name, declared.checked(getattr(self, declared.name)))
        self.check()

    def check(self) -> None:
        """Refuse options that are each valid but do not go together."""

    @classmethod
    def from_given(cls, given: dict[str, object]) -> Self:
        """Make the options from those that the caller has named."""
        return cls(**given)  # type: ignore[arg-type]

    def non_default(self) -> dict[str, object]:
        """Return what the user gave that bears on the result. Jobs are keyed on this, so a new option orphans none."""
        declared = (each for each in declarations(type(self)) if not each.option.incidental)
        return {each.name: value for each in declared if (value := getattr(self, each.name)) != each.default}


def declarations(options: type[Options]) -> list[Declaration]:
    """Return a class's options: its arguments, then its own options, then those that it inherits."""
    by_name = {field.name: field for field in fields(options)}
    found: dict[str, Declaration] = {}
    for owner in options.__mro__:
        for name, hint in inspect.get_annotations(owner).items():
            if name not in found and hasattr(hint, "__metadata__"):
                kind, option = get_args(hint)
                found[name] = Declaration(name, kind, by_name[name].default, not by_name[name].kw_only, option)
    return sorted(found.values(), key=lambda declared: not declared.positional)


def require_unset(options: Options, names: Iterable[str], reason: str) -> None:
    """Refuse any of the options `names` that was given. `reason` completes the sentence "--x can't be used ..."."""
    given = options.non_default().keys() & set(names)
    flags = [declared.flag for declared in declarations(type(options)) if declared.name in given]
    require(not flags, f"{listing(flags)} can't be used {reason}.")


def as_tuple(values: object) -> tuple[Any, ...]:
    """Return the values of an option that takes one or several. Checking has made them a tuple."""
    assert isinstance(values, tuple)
    return values


COMMANDS: dict[str, type[Options]] = {}  # by the function's name


def command[**Parameters, Declared: Options, Result](
    options: Callable[Parameters, Declared],
) -> Callable[[Callable[[Declared], Result]], Callable[Parameters, Result]]:
    """Turn a function of one options object into a public function that takes each option as a parameter."""
    kind: Any = options

    def decorate(function: Callable[[Declared], Result]) -> Callable[Parameters, Result]:
        declared = [each for each in declarations(kind) if each.option.only != "cli"]
        returns = inspect.signature(function).return_annotation
        signature = inspect.Signature(list(map(_parameter, declared)), return_annotation=returns)

        @wraps(function, assigned=("__module__", "__name__", "__qualname__"))
        def public(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            given = signature.bind(*arguments, **keywords).arguments
            if "ipykernel" in sys.modules:
                given.setdefault("progress", NotebookProgress())
            return function(kind.from_given(given))

        described = "".join(f"\n    {each.name}: {each.help}" for each in declared)
        public.__doc__ = f"{inspect.getdoc(kind)}\n\nArgs:{described}"
        public.__signature__ = signature  # type: ignore[attr-defined]
        COMMANDS[function.__name__] = kind
        return public

    return decorate


class _Variadic[**Parameters, ReturnedBy](Protocol):
    @overload
    def __call__(self, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> ReturnedBy: ...
    @overload
    def __call__(self, first: Any, second: Any, /, *others: Any, **keywords: Any) -> ReturnedBy: ...


def variadic[**Parameters, Result](function: Callable[Parameters, Result]) -> _Variadic[Parameters, Result]:
    """Tell type checkers that a command takes any number of arguments, which a dataclass can't express."""
    return function


def _parameter(declared: Declaration) -> inspect.Parameter:
    parameter = inspect.Parameter
    if declared.positional and declared.item_kind:
        return parameter(declared.name, parameter.VAR_POSITIONAL, annotation=declared.item_kind)
    kind = parameter.POSITIONAL_OR_KEYWORD if declared.positional else parameter.KEYWORD_ONLY
    default = parameter.empty if declared.default is MISSING else declared.default
    return parameter(declared.name, kind, default=default, annotation=declared.type)
