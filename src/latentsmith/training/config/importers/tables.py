"""Reading another trainer's config so that no key can be overlooked: whatever nobody asked for is listed."""

import math
import os
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from latentsmith.data.buckets import MAX_RESOLUTION
from latentsmith.data.paths import corrected_path, is_windows_path
from latentsmith.errors import LatentsmithError, did_you_mean
from latentsmith.files.paths import is_url
from latentsmith.settings import Admit
from latentsmith.training.config.documents import VARIABLE, Document

T = TypeVar("T")
SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
ALWAYS = object()  # No value of this key is what we do.
# Keys without a setting: the reason, then each key with the value (or tuple of values) that asks for nothing.
Unsupported = Mapping[str, Mapping[str, Any]]


def _each_at(value: object) -> Callable[[str], dict[str, object]]:
    """For the tables of `Unsupported`: give that value to each of some keys, which have spaces between them."""
    return lambda keys: dict.fromkeys(keys.split(), value)


off, one, always = _each_at(None), _each_at(1), _each_at(ALWAYS)


@dataclass
class ImportContext:
    """The config file being imported, the flags given beside it, and what there is to tell the user."""

    file: Path
    program: str
    flags: Mapping[str, Any]
    substitutes: bool = False
    name: str | None = None
    unhonoured: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    named_in: Path | None = None
    admit: Admit | None = None

    def within(self, file: Path) -> "ImportContext":
        """For a file that this one names. What is listed for it joins the same list."""
        return replace(self, file=file, named_in=self.file)

    @property
    def folders(self) -> list[str]:
        """Where the other program may have been started. ai-toolkit keeps its jobs in `config` under that folder."""
        own, outer = (Path(os.path.abspath(each)).parent for each in (self.file, self.named_in or self.file))
        return list(dict.fromkeys(map(str, [Path.cwd(), own, outer, *[outer.parent] * (outer.name == "config")])))

    def find(self, location: str) -> str | None:
        if is_url(location):
            return self.admitted(location)
        forms = [os.path.expanduser(each) for each in (location, location.replace("\\", "/"))]
        paths = (os.path.join(folder, form) for form in forms for folder in self.folders)
        return next((self.admitted(os.path.abspath(path)) for path in paths if os.path.exists(path)), None)

    def admitted(self, location: str) -> str:
        if self.admit:
            self.admit(location)
        return location

    def report(self) -> str:
        count, lines = len(self.unhonoured), [f"Read {self.file} as {self.program}."]
        lines[0] += f" Not honoured as written ({count}):" if count else " Every key is honoured."
        lines += [f"  {path}: {'; '.join(reasons)}" for path, reasons in self.unhonoured.items()]
        return "\n".join([*lines, *dict.fromkeys(self.notes)])


def as_number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    return None


def as_switch(value: Any) -> bool | None:
    return SWITCHES.get(str(value).strip().lower())


def same(value: Any, other: Any) -> bool:
    """Whether a file's value means `other`, however it is spelt. None stands for anything that is off or empty."""
    if isinstance(other, tuple):
        return any(same(value, each) for each in other)
    if isinstance(other, list):
        return isinstance(value, list) and len(value) == len(other) and all(map(same, value, other))
    if other is None:
        return not value or as_switch(value) is False or as_number(value) == 0
    if isinstance(other, bool):
        return as_switch(value) is other
    return str(value).strip().lower() == other if isinstance(other, str) else as_number(value) == other


class ConfigTable:
    """One table of an imported file. Reading a key counts as honouring it, and a null or blank one is absent."""

    def __init__(self, context: ImportContext, keys: Document, path: str = "") -> None:
        self.context, self.flags, self.path, self._keys = context, context.flags, path, keys
        self._asked: set[str] = set()
        for key in keys.repeated:
            self.decline(key, "is given twice, and only the last value counts")

    def __contains__(self, key: str) -> bool:
        return self._keys.get(key) not in (None, "")

    def where(self, key: str) -> str:
        return f"{self.path}.{self._keys.typed_keys.get(key, key)}".removeprefix(".")

    def error(self, key: str, problem: str) -> LatentsmithError:
        return LatentsmithError(f"In {self.context.file}, {self.where(key)} {problem}")

    def accept(self, *keys: str) -> None:
        """These keys ask for nothing that is not done, or a flag has replaced them."""
        self._asked.update(keys)

    def decline(self, key: str, reason: str) -> None:
        """List a key, or the default that its absence stands for."""
        self.accept(key)
        paths = _leaves(self.where(key), self._keys[key]) if key in self._keys else [f"{self.where(key)} (absent)"]
        for path in paths:
            if reason not in (reasons := self.context.unhonoured.setdefault(path, [])):
                reasons.append(reason)

    def decline_unless(self, key: str, neutral: Any, reason: str) -> None:
        self.accept(key)
        if key in self and not same(self._keys[key], neutral):
            self.decline(key, reason)

    def tune(self, methods: Mapping[str, str]) -> None:
        """Keys that only tune a method, after the key that turns it on, are listed only along with that."""
        for method, tuning in methods.items():
            for key in tuning.split():
                if self.asks_for(key) and self.asks_for(method):
                    self.decline(key, f"belongs to {method}")
                self.accept(key)

    def has(self, key: str) -> bool:
        """Whether the key is there, even if blank."""
        return key in self._keys

    def asks_for(self, key: str) -> bool:
        """Whether the key is on, without honouring it."""
        return not same(self._keys.get(key), None)

    def is_on(self, key: str) -> bool:
        return not same(self.value(key), None)

    def unasked(self) -> list[str]:
        return [key for key in self._keys if key not in self._asked]

    def close(self, *unsupported: Unsupported) -> None:
        """List every key that was not asked for, unless its value asks for nothing."""
        known = {key: (value, why) for each in unsupported for why, keys in each.items() for key, value in keys.items()}
        for key in self.unasked():
            if key in known:
                self.decline_unless(key, *known[key])
            else:
                self.decline(key, f"is not a key that latentsmith knows.{did_you_mean(key, [*self._asked, *known])}")

    def value(self, key: str) -> Any:
        self.accept(key)
        return self._substituted(key, self._keys[key]) if key in self else None

    def _substituted(self, key: str, value: Any) -> Any:
        def variable(match: re.Match[str]) -> str:
            if self.context.admit:
                raise self.error(key, f"uses {match[0]}, and variables are read only on the command line.")
            if match[1] not in os.environ:
                raise self.error(key, f"uses {match[0]}, but the environment variable {match[1]} is not set.")
            return os.environ[match[1]]

        if isinstance(value, list):
            return [self._substituted(key, each) for each in value]
        if not isinstance(value, str) or not self.context.substitutes:
            return value
        return re.sub(VARIABLE, variable, value).replace("[name]", self.context.name or "[name]")

    def wrong(self, key: str, wanted: str) -> LatentsmithError:
        return self.error(key, f"must be {wanted}, not {reprlib.repr(self._keys[key])}.")

    def items(self, key: str) -> list[Any]:
        """A list, where one value may stand for a list of one."""
        value = self.value(key)
        return [each for each in (value if isinstance(value, list) else [value]) if each not in (None, "")]

    def text(self, key: str) -> str | None:
        value = self.value(key)
        if isinstance(value, dict | list):
            raise self.wrong(key, "text (in quotes, if it begins with a bracket or holds a colon)")
        return None if value is None or value is False else str(value)

    def texts(self, key: str) -> list[str]:
        if any(isinstance(each, dict | list) for each in self.items(key)):
            raise self.wrong(key, "a list of texts (each in quotes, if it begins with a bracket or holds a colon)")
        return [str(each) for each in self.items(key)]

    def word(self, key: str, default: str = "") -> str:
        return (self.text(key) or default).strip().lower()

    def switch(self, key: str, default: bool = False) -> bool:
        value = self.value(key)
        if (switch := default if value is None else as_switch(value)) is None:
            raise self.wrong(key, "true or false")
        return switch

    def number(self, key: str, default: T, least: float = 0, most: float = math.inf, whole: bool = False) -> float | T:
        if (value := self.value(key)) is None:
            return default
        if (number := as_number(value)) is None or (whole and number % 1) or not least <= number <= most:
            span = f"from {least:g} up" if most == math.inf else f"from {least:g} to {most:g}"
            raise self.wrong(key, f"a {'whole ' * whole}number {span}")
        return number

    def whole(self, key: str, default: T, least: int = 0, most: float = math.inf) -> int | T:
        if (number := self.number(key, None, least, most, whole=True)) is None:
            return default
        return int(text) if (text := str(self.value(key))).isdecimal() else int(number)  # A float rounds a large seed.

    def sides(self, key: str) -> list[int]:
        """512, [512, 768] or "512,768"."""
        sides = [as_number(part) for each in self.items(key) for part in str(each).strip("[]").split(",")]
        if not all(side and 0 < side <= MAX_RESOLUTION and side % 1 == 0 for side in sides):
            raise self.wrong(key, f"a number of pixels up to {MAX_RESOLUTION}, or a list of them")
        return [int(side) for side in sides if side]

    def location(self, key: str, flag: str = "") -> str | None:
        """A file or folder that must exist, unless `flag` was given in its place."""
        self.accept(key)
        return self.find(key, text) if flag not in self.flags and (text := self.text(key)) else None

    def find(self, key: str, location: str) -> str:
        if found := self.context.find(location) or self.context.find(location.strip()):
            return found
        paths = (os.path.join(folder, os.path.expanduser(location)) for folder in self.context.folders)
        if found := next(filter(os.path.exists, map(corrected_path, paths)), None):
            self.context.notes.append(f"{self.where(key)} is taken to be {found}.")
            return self.context.admitted(found)
        if is_windows_path(location):
            hint = "is a Windows path. Change it to where the files are on this machine"
        elif not location.isprintable():
            hint = "holds a backslash's escape. Put Windows paths in 'single quotes'"
        elif os.path.isabs(location):
            hint = "does not exist. Check the path"
        else:
            hint = f"is not in {' or '.join(self.context.folders)}. Check the path"
        raise self.error(key, f"is {location!r}, which {hint}.")

    def model(self, key: str, flag: str) -> str | None:
        """A file or folder if there is one, and otherwise an alias or a Hub id. None if `flag` was given."""
        self.accept(key)
        name = "" if flag in self.flags else (self.text(key) or "").strip()
        is_path = os.path.isabs(name) or name.startswith((".", "~")) or is_windows_path(name)
        return self.find(key, name) if is_path else (name and self.context.find(name)) or name or None

    def table(self, key: str) -> "ConfigTable":
        self.accept(key)
        if key in self and not isinstance(self._keys[key], Document):
            raise self.wrong(key, "a table of keys")
        return ConfigTable(self.context, self._keys.get(key) or Document(), self.where(key))

    def pairs(self, key: str) -> "ConfigTable":
        """Texts such as "weight_decay=0.1", as a table. Their values are Python's, and are never evaluated."""
        if isinstance(self._keys.get(key), Document):
            return self.table(key)
        items = [item for text in self.texts(key) for item in re.split(r"\s(?=[\"']?\w+=)", text) if item.strip()]
        if not all("=" in item for item in items):
            raise self.wrong(key, 'a list of texts such as "name=value"')
        parts = (item.split("=", 1) for item in items)
        pairs = ((name.strip(" \"'"), value.strip(" \"',")) for name, value in parts)
        values = ((name, value.strip("()[]").split(",") if name == "betas" else value) for name, value in pairs)
        return ConfigTable(self.context, Document(pair for pair in values if pair[1] != "None"), self.where(key))

    def tables(self, key: str, bare: str | None = None) -> list["ConfigTable"]:
        """A list of tables. With `bare`, an item that is only text stands for a table of that one key."""
        self.accept(key)
        value = self._keys[key] if key in self else []
        items = value if isinstance(value, list) else [value]
        items = [Document([(bare, each)]) if bare and isinstance(each, str) else each for each in items]
        if not all(each is None or isinstance(each, Document) for each in items):
            raise self.wrong(key, "a list of tables")
        path = self.where(key)
        return [ConfigTable(self.context, each, f"{path}[{index}]") for index, each in enumerate(items) if each]

    def drop(self, reason: str) -> None:
        """List this whole table."""
        self.accept(*self._keys)
        self.context.unhonoured[self.path] = [reason]


class NestedTables:
    """Tables such as `[general]`, a dataset and its subset. The innermost value of a key wins."""

    def __init__(self, *tables: ConfigTable) -> None:
        self.tables = tables

    def __getitem__(self, key: str) -> ConfigTable:
        for table in self.tables:
            table.accept(key)
        return next((table for table in reversed(self.tables) if key in table), self.tables[-1])


def _leaves(path: str, value: Any) -> Iterator[str]:
    if isinstance(value, Document) and value:
        for key, each in value.items():
            yield from _leaves(f"{path}.{value.typed_keys[key]}", each)
    else:
        yield path
