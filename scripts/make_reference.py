"""Writes what follows from the settings: docs/settings.md, and the stub that editors complete keywords from."""

import ast
import inspect
import json
import textwrap
import types
import typing
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

from pydantic import BeforeValidator

import latentsmith
from latentsmith.data.settings import Preprocessing
from latentsmith.settings import Listed, Location, Precision, Quantization, Settings, flag_type, type_parts
from latentsmith.training.config.settings import GROUPS

ROOT = Path(__file__).parents[1]
COMMANDS = (
    "train",
    "check",
    "caption",
    "cache",
    "embed",
    "sample",
    "export",
    "inspect",
    "publish",
    "compile",
    "verify",
    "doctor",
)
ALIASES = {
    "_Path": "str | os.PathLike[str]",
    "_Paths": "_Path | Sequence[_Path]",
    "_Dtype": f"Literal{list(typing.get_args(Precision))}",
    "_Quantization": f"Literal{list(typing.get_args(Quantization))}",
    "_Listener": "Callable[[Event], object]",
    "_Stop": "Callable[[], bool] | threading.Event",
}
OPENING = """# Settings

<!-- Written by scripts/make_reference.py. -->

Each setting is a [Python keyword](python.md) and a flag: `batch_size` is `--batch-size`,
but `from_run` is `--from`. Those of `train` are also keys of a [`--config` file](training.md#settings).
A blank default comes from the model or the machine, or is nothing.
Every command also takes `--json`. For `ui`, `serve`, `demo` and `store`, see their `--help`.
"""


def table(kind, without=()):
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for name, field in sorted(
        kind.model_fields.items(), key=lambda item: item[0] not in ("source", "captions", "model")
    ):
        is_blank = field.default in (None, (), []) or "recipe" in field.description
        default = "required" if field.is_required() else "" if is_blank else json.dumps(field.default)
        typed = flag_type(field)
        literals = [each for each in type_parts(typed) if typing.get_origin(each) is typing.Literal]
        choices = ", ".join(f"`{value}`" for each in literals for value in typing.get_args(each))
        meaning = " ".join(field.description.split()).replace("|", "\\|") + (f" One of {choices}." if choices else "")
        rows += [f"| `{name}` | {default} | {meaning} |"] * (name not in without)
    return "\n".join(rows) + "\n"


def page():
    parts, listed = [OPENING, "## train\n"], set()
    for title, group in GROUPS.items():
        parts += [f"### {title}\n", table(group, listed)]
        listed |= group.model_fields.keys()
    parts += ["## check\n", "It takes all the settings of `train`, and:\n", table(latentsmith.check.settings, listed)]
    for name in COMMANDS[2:]:
        parts += [f"## {name}\n", table(getattr(latentsmith, name).settings)]
    return "\n".join(parts)


def shortened(text):
    return reduce(lambda text, name: text.replace(ALIASES[name], name), ALIASES, text)


class Stub:
    """Keywords have the types that may be given, which are wider than those that the settings hold."""

    def __init__(self):
        self.imports = {
            "import os",
            "import threading",
            "from collections.abc import Callable, Iterable, Mapping, Sequence",
        }
        self.imports |= {"from typing import Any, Literal", "from latentsmith.events.types import Event"}

    def type(self, kind):
        origin, members = typing.get_origin(kind), typing.get_args(kind)
        if origin is typing.Annotated and members[:2] == typing.get_args(Location):
            return "str | os.PathLike[str]"
        if origin is typing.Annotated:
            inner, lists = (
                self.type(members[0]),
                [e for e in type_parts(members[0]) if typing.get_origin(e) in (list, Sequence)],
            )
            if lists and any(
                isinstance(each, BeforeValidator) for each in members
            ):  # One item stands for a list of it.
                return self.union([self.type(typing.get_args(lists[0])[0]), *["str"] * (Listed not in members), inner])
            return inner
        if origin in (typing.Union, types.UnionType):
            return self.union(map(self.type, members))
        if origin is typing.Literal:
            return f"Literal[{', '.join(map(repr, members))}]"
        if origin:
            return f"{'Sequence' if origin is list else self.type(origin)}[{', '.join(map(self.type, members))}]"
        if isinstance(kind, type) and issubclass(kind, Settings):
            return "Mapping[str, Any]"
        if kind in (None, type(None), ...):
            return "..." if kind is ... else "None"
        if kind.__module__ == "os":
            return f"os.{kind.__name__}"
        if kind.__module__ not in ("builtins", "typing", "collections.abc"):
            self.imports.add(f"from {kind.__module__} import {kind.__name__}")
        return kind.__name__

    @staticmethod
    def union(texts):
        def members(node):
            return [*members(node.left), *members(node.right)] if isinstance(node, ast.BinOp) else [ast.unparse(node)]

        return " | ".join(dict.fromkeys(each for text in texts for each in members(ast.parse(text).body[0].value)))

    def function(self, function, kind=None):
        signature, hints = (
            inspect.signature(function),
            typing.get_type_hints(kind or function.settings, include_extras=True),
        )
        hints = {"source": Location} | hints
        words = []
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
                words.append("*")
            if name in hints:
                words.append(
                    f"{name}: {self.type(hints[name])}" + " = ..." * (parameter.default is not parameter.empty)
                )
        controls = [
            "on_event: Callable[[Event], object] | None = ...",
            "stop: Callable[[], bool] | threading.Event | None = ...",
        ]
        words += controls * ("stop" in signature.parameters)
        # Lines are broken between keywords only.
        joined = ", ".join(shortened(word).replace(" ", "\0") for word in words)
        lines = textwrap.fill(
            joined, 120, initial_indent="    ", subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
        )
        summary = inspect.getdoc(function).partition("\n")[0]
        head = f"def {function.__name__}(\n{lines.replace(chr(0), ' ')}\n) -> {self.type(signature.return_annotation)}:"
        return f'{head}\n    """{summary}"""\n'

    def subclass(self, kind):
        self.imports.add(f"from {kind.__module__} import {kind.__name__} as _{kind.__name__}")
        method = self.function(kind).replace(f"def {kind.__name__}(", "def __init__(self,")
        return f"class {kind.__name__}(_{kind.__name__}):\n{textwrap.indent(method, '    ')}"

    def text(self):
        public = {name: getattr(latentsmith, name) for name in latentsmith.__all__}
        functions = [self.function(public.pop(name)) for name in COMMANDS]
        functions.append(self.function(public.pop("open_dataset"), Preprocessing))
        functions.append(self.subclass(public.pop("CachedDataset")))
        self.imports |= {f"from {each.__module__} import {name} as {name}" for name, each in public.items()}
        opening = ["# Written by scripts/make_reference.py.", "# ruff: noqa", "# fmt: off", *sorted(self.imports), ""]
        return "\n".join(
            [*opening, "__version__: str", *(f"{name} = {kind}" for name, kind in ALIASES.items()), "", *functions]
        )


def files():
    return {ROOT / "docs/settings.md": page(), ROOT / "src/latentsmith/__init__.pyi": Stub().text()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8", newline="\n")
