"""A command's flags, from the definition of its settings, and how it prints its result."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, TypeVar, get_args, get_origin

from cyclopts import CoercionError, Parameter, Token, convert
from pydantic import ValidationError

from latentsmith.errors import LatentsmithError
from latentsmith.events.terminal import printable
from latentsmith.redaction import redacted, without_secrets
from latentsmith.settings import Settings, as_choice, complaint, flag_type
from latentsmith.synonyms import flag_of
from latentsmith.training.config.settings import TrainSettings

Command = TypeVar("Command", bound=Callable[..., Any])
Json = Annotated[bool, Parameter(help="Print one JSON summary on standard output.")]


def show(summary: Mapping[str, Any], sentence: str, as_json: bool) -> None:
    print(json.dumps(redacted(summary)) if as_json else printable(without_secrets(sentence)))


def flags(kind: type[Settings], only: Sequence[str] | None = None) -> Callable[[Command], Command]:
    """Give a command a flag for each setting. It gets those that were given in `**given`.

    A setting that the command lists itself keeps the form that it has there, and only gets its help.
    """

    def decorate(command: Command) -> Command:
        *listed, _ = inspect.signature(command).parameters.values()
        own, fields = {each.name: each for each in listed}, kind.model_fields
        for name in own.keys() & fields.keys():
            helped = Annotated[own[name].annotation, Parameter(help=fields[name].description)]  # type: ignore[valid-type]
            own[name] = own[name].replace(annotation=helped)
        leading = [each.name for each in listed if each.kind is each.POSITIONAL_ONLY]
        names = dict.fromkeys([*leading, *(only or fields), *own])
        parameters = list(filter(None, (own.get(name) or _flag(kind, name) for name in names)))
        vars(command)["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def _flag(settings: type[Settings], name: str) -> inspect.Parameter | None:
    field = settings.model_fields[name]
    if (kind := flag_type(field)) is None:
        return None
    flag = flag_of(name)
    # A switch can be turned off if it may be on already: by default, or in a --config file.
    may_be_on = (field.default is not False or name in TrainSettings.model_fields) and not name.startswith("no_")
    parameter = Parameter(
        name=f"--{flag}",
        help=field.description,
        negative=f"--no-{flag}" if may_be_on and kind in (bool, bool | None) else (),
        converter=partial(_convert, settings, name),
        show_default=bool(field.default) and "recipe" not in (field.description or ""),
    )
    default = inspect.Parameter.empty if field.is_required() else field.default
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, parameter]
    )


def _convert(settings: type[Settings], name: str, kind: Any, tokens: Sequence[Token]) -> Any:
    """The settings judge each value, so that it means what it would in a file. cyclopts would round 2.5 steps."""
    is_list = any(get_origin(each) is list for each in (kind, *get_args(kind)))
    words = [as_choice(token.value) if "Literal" in str(kind) else token.value for token in tokens]
    value: Any = words if is_list else words[0]
    if not any("." in word for word in words):
        with suppress(CoercionError):
            value = convert(kind, words)
    try:
        settings(**{name: value})
    except ValidationError as error:
        if fault := next((each for each in error.errors() if each["loc"][0] == name), None):
            typed = " ".join(words) if isinstance(fault["input"], list) else fault["input"]
            raise LatentsmithError(f"--{flag_of(name)} {typed}: {complaint(fault)}. See --help.") from error
    return value
