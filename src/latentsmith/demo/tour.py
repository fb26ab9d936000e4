"""`demo`: train the starter on a subject that it has never seen and export it, through the ordinary commands."""

import io
import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypedDict

from PIL import Image

from latentsmith.compute.devices import gpu_problem
from latentsmith.demo import scenes
from latentsmith.demo.dataset import IMAGES, SHOWN, TRAINING, Files, sample_dataset, write_dataset
from latentsmith.demo.judge import judge
from latentsmith.demo.sheet import contact_sheet
from latentsmith.errors import LatentsmithError
from latentsmith.exporters.webgpu.folder import SITE_FOLDER
from latentsmith.files import unsealed
from latentsmith.files.ownership import FileOutput, FolderOutput, changes_in
from latentsmith.files.paths import PathLike
from latentsmith.files.run_folder import RunFolder
from latentsmith.sampling.images import check_output, save_image
from latentsmith.synonyms import as_flags
from latentsmith.training.resume import recorded_config, refuse_other_files

FIRST_TRAINING = {"holdout": 8}  # With its own recorded settings, this goes on with a run of the first release's demo.
KEPT = [
    scenes.Scene("house", "red", "meadow", "day"),
    scenes.Scene("car", "blue", "desert", "sunset"),
    scenes.Scene("balloon", "yellow", "snow", "night"),
    scenes.Scene("mushroom", "purple", "sea", "day"),
]


class DemoSummary(TypedDict):
    """What the demo made. `before` and `after` count the cats, of `prompts`, that match their prompt.

    `kept` counts the images of the starter's own subjects, of as many prompts, that still do with the LoRA.
    """

    picture: str
    report: str
    run: str
    site: str
    prompts: int
    before: int
    after: int
    kept: int


def tour(out: PathLike, command_line: Callable[[Sequence[str]], int]) -> DemoSummary:
    """`command_line` runs latentsmith's own arguments, and returns the exit code."""
    folder = Path(out).expanduser()
    photos, store, run, site = (folder / name for name in ("cats", "store", "run", "site"))
    dataset, picture = sample_dataset(), folder / "before-after.png"
    sheet = _check_folder(Path(os.path.abspath(folder)), dataset)
    device: list[str] = []
    if problem := gpu_problem():
        _say(f"The demo is small enough for the CPU, but a real model is not. {problem}")
        device = ["--device", "cpu"]

    def command(*words: object) -> None:
        arguments = [str(word) for word in words] + device
        print(f"$ latentsmith {shlex.join(arguments)}", flush=True)
        if code := command_line(arguments):
            raise KeyboardInterrupt if code == 130 else LatentsmithError("The demo stopped at the command above.")

    def generate(model: object, name: str, shown: list[scenes.Scene] = SHOWN) -> list[Image.Image]:
        paths = _samples(folder / name)
        for seed, (scene, path) in enumerate(zip(shown, paths, strict=True)):
            command("sample", model, "--prompt", scene.caption, "--seed", seed, "--out", path)
        return list(map(_read, paths))

    _say(f"1. The starter knows {', '.join(f'{name}s' for name in scenes.KNOWN_SUBJECTS)}, but has never seen a cat.")
    before = generate("starter", "before")
    _say(f"2. A dataset is images with captions beside them. Writing {IMAGES} cats to {photos}")
    write_dataset(photos, dataset)
    _say("3. Encode the images and captions once. `train` would also do this by itself.")
    command("cache", photos, "--model", "starter", "--store", store)
    _say("4. Train a LoRA that keeps the other subjects. Ctrl-C saves, and the same command goes on.")
    is_first = (recorded := recorded_config(RunFolder(run))) and not recorded.get("preserve")
    settings = FIRST_TRAINING if is_first else TRAINING
    command("train", photos, "--model", "starter", "--store", store, "--out", run, *as_flags(settings))
    _say("5. The same prompts and seeds again. A run folder stands for its model with its LoRA.")
    after = generate(run, "after")
    _say("6. Its own subjects, with the LoRA. Without --preserve, these would come out as cats too.")
    kept = generate(run, "kept", KEPT)

    save_image(_sheet(dataset, before, after, kept), picture, sheet)
    right = [_matching(before, SHOWN), _matching(after, SHOWN), _matching(kept, KEPT)]
    _say(
        f"Cats that match their prompt: {right[0]} of {len(SHOWN)} before, and {right[1]} after. "
        f"Other subjects kept: {right[2]} of {len(KEPT)}."
    )
    _say("7. Compile the model and its LoRA to WebGPU, and check the result in a browser if there is one.")
    examples = [word for scene in SHOWN for word in ("--example", scene.caption)]
    command("export", run, "--to", "webgpu", "--out", site, "--title", "The starter, with cats", *examples)
    return DemoSummary(
        picture=str(picture),
        report=str(run / "report.html"),
        run=str(run),
        site=str(site),
        prompts=len(SHOWN),
        before=right[0],
        after=right[1],
        kept=right[2],
    )


def _matching(images: list[Image.Image], shown: list[scenes.Scene]) -> int:
    return sum(judge(image) == scene for image, scene in zip(images, shown, strict=True))


def _say(text: str) -> None:
    print(f"\n# {text}", flush=True)


def _check_folder(folder: Path, dataset: Files) -> FileOutput:
    """Refuse at once what any step would, and any file added to cats/. Gives the contact sheet's output."""

    def is_ours(name: str) -> bool:
        return name in dataset and unsealed.holds(partial(_has, dataset[name]), folder / "cats" / name)

    def is_unsealed_sheet(path: Path) -> bool:
        return any(_has(each, path) for each in earlier_sheets)

    FolderOutput("dataset of the demo", "--out", lambda cats: changes_in(cats, is_ours, dataset)).check(folder / "cats")
    rows = [_samples(folder / name) for name in ("before", "after", "kept")]
    for path in chain(*rows):
        check_output(path)
    refuse_other_files(RunFolder(folder / "run"))
    SITE_FOLDER.check(folder / "site")
    earlier_sheets = []
    with suppress(OSError):
        before, after = (list(map(_read, row)) for row in rows[:2])
        earlier_sheets = [_sheet(dataset, before, after, [], word) for word in ("images", "pictures")]
    sheet = FileOutput("contact sheet", "--out", "demo", is_unsealed_sheet)
    sheet.check(folder / "before-after.png")
    return sheet


def _has(content: Image.Image | str, path: Path) -> bool:
    """Pixels are compared, since builds of zlib give different bytes."""
    if isinstance(content, str):
        return unsealed.read(path).replace(b"\r\n", b"\n") == content.encode()
    return (
        not unsealed.png_text(path)
        and (found := _read(path)).size == content.size
        and found.tobytes() == content.tobytes()
    )


def _samples(folder: Path) -> list[Path]:
    return [folder / f"{seed}.png" for seed in range(len(SHOWN))]


def _read(path: Path) -> Image.Image:
    return Image.open(io.BytesIO(path.read_bytes()))


def _sheet(
    dataset: Files, before: list[Image.Image], after: list[Image.Image], kept: list[Image.Image], word: str = "images"
) -> Image.Image:
    taught = [each for each in dataset.values() if not isinstance(each, str)]
    rows = {
        f"Some of the {IMAGES} training {word}": taught[: len(SHOWN)],
        "Before: the starter, asked for a cat": before,
        "After: the same prompts and seeds, with the LoRA": after,
        "Kept: its own subjects, with the LoRA": kept,
    }
    return contact_sheet({heading: row for heading, row in rows.items() if row})
