"""A form's fields, from the definition of its settings, and the command that does the same."""

import re
import shlex
import sys
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple, get_args, get_origin

import tomli_w

from latentsmith.errors import LatentsmithError
from latentsmith.settings import Admit, Settings, flag_type, type_parts
from latentsmith.synonyms import as_flags, flag_of
from latentsmith.training.config.config_files import overriding

EMPTY = '""'  # A blank field is a setting that is not given, so this stands for a text of no characters.
TABLES_FILE = "tables.toml"


class FormField(NamedTuple):
    """`choices` has each value by what its field holds for it. A `switch` is off unless it is given."""

    name: str
    flag: str
    help: str
    kind: Literal["text", "lines", "tables", "choice", "switch"]
    choices: dict[str, Any]
    default: str


@cache
def fields_of(settings: type[Settings]) -> dict[str, FormField]:
    fields = {}
    for name, field in settings.model_fields.items():
        typed = flag_type(field)
        parts, words = type_parts(typed), " ".join((field.description or "").split())
        choices = {str(each): each for part in parts if get_origin(part) is Literal for each in get_args(part)}
        choices |= {"on": True, "off": False} if bool in parts else {}
        is_fixed = not field.is_required() and field.default not in (None, (), []) and "recipe" not in words
        kind: Any = "choice" if choices else "text"
        if typed is None:
            kind = "tables"
        elif any(get_origin(part) in (list, Sequence) for part in parts):
            kind, words = "lines", re.sub(r"[;.] [Mm]ay be repeated\.", ". One on each line.", words)
            words += f" Of {', '.join(choices)}." * bool(choices)
        elif is_fixed and field.default is False:
            kind = "switch"
        default = as_text(name, field.default) if is_fixed and field.default != "" else ""
        fields[name] = FormField(name, f"--{flag_of(name)}" if typed else f"[[{name}]]", words, kind, choices, default)
    return fields


def read_form(settings: type[Settings], form: Mapping[str, str], names: Iterable[str]) -> dict[str, Any]:
    """Those of `names` that are not blank, as a file would give them. The settings judge them."""
    values: dict[str, Any] = {}
    for field in (fields_of(settings)[name] for name in names if form.get(name)):
        text = form[field.name].replace("\r\n", "\n")
        if field.kind == "tables":
            values[field.name] = _tables(field.name, text)
        elif field.kind == "lines":
            values[field.name] = ["" if line == EMPTY else line for line in text.split("\n") if line.strip()]
        else:
            values[field.name] = field.choices.get(text, "" if text == EMPTY else text)
    return {name: value for name, value in values.items() if value != []}


def checked(settings: type[Settings], values: Mapping[str, Any], admit: Admit) -> dict[str, Any]:
    """The keywords for a job, once each place in them has been admitted."""
    return settings.confined(values, admit).model_dump(mode="json", include=set(values), warnings=False)


def _tables(name: str, text: str) -> Any:
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise LatentsmithError(f"The {name} are not valid TOML: {error}.") from error
    if document.keys() - {name}:
        raise LatentsmithError(f"The {name} must be tables, each headed [[{name}]].")
    return document.get(name, [])


def as_text(name: str, value: Any) -> str:
    """What a field holds for a value."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "\n".join(f"[[{name}]]\n{tomli_w.dumps(table)}" for table in value)
    if isinstance(value, list):
        return "\n".join(as_text(name, each) for each in value)
    if isinstance(value, bool):
        return "on" if value else "off"
    return " ".join(str(value).splitlines()) or EMPTY


def as_form(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: as_text(name, value) for name, value in values.items() if value is not None}


def train_command(keywords: Mapping[str, Any], fields: Mapping[str, FormField]) -> tuple[str, str]:
    """For a POSIX shell, or on Windows for PowerShell. And the text of the file that it needs, if any."""
    tables = {name: value for name, value in keywords.items() if fields[name].kind == "tables"}
    # A flag would override what the tables set for themselves. And --no-text has no opposite.
    flagless = overriding(tables) | {name for name in keywords if name.startswith("no_") and not keywords[name]}
    filed = {name: value for name, value in keywords.items() if name in flagless}
    flags = {name: value for name, value in keywords.items() if name not in tables | filed}
    source = [flags.pop("source")] if not str(flags.get("source", "-")).startswith("-") else []
    words = [*source, *["--config", TABLES_FILE] * bool(tables | filed), *as_flags(flags)]
    text = "\n".join(filter(None, [tomli_w.dumps(filed), *as_form(tables).values()]))
    return " ".join(["latentsmith train", *map(_quoted, words)]), text


def _quoted(word: str) -> str:
    if sys.platform != "win32":
        return shlex.quote(word)
    return word if re.fullmatch(r"[\w./\\:-]+", word) else "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", word) + "'"
