"""The sample dataset: drawings of a subject that the starter has never seen."""

import os
import random
from itertools import product
from pathlib import Path

from PIL import Image

from latentsmith.demo import scenes
from latentsmith.files.atomic import atomic

TRAINING = {"trigger": "cat", "preserve": True, "steps": 300, "holdout": 8}
SHOWN = [  # None of these is in the dataset.
    scenes.Scene(scenes.NEW_SUBJECT, "red", "meadow", "day"),
    scenes.Scene(scenes.NEW_SUBJECT, "blue", "desert", "sunset"),
    scenes.Scene(scenes.NEW_SUBJECT, "yellow", "snow", "night"),
    scenes.Scene(scenes.NEW_SUBJECT, "purple", "sea", "day"),
]
IMAGES = 112  # Every other combination, twice.
Files = dict[str, Image.Image | str]


def sample_dataset(count: int = IMAGES) -> Files:
    rng = random.Random(0)
    every = (scenes.Scene(scenes.NEW_SUBJECT, *rest) for rest in product(scenes.COLOURS, scenes.SETTINGS, scenes.TIMES))
    files: Files = {}
    for index, scene in enumerate(rng.sample([scene for scene in every if scene not in SHOWN] * 2, IMAGES)[:count]):
        files[f"{index:03d}.png"] = scenes.draw(scene, rng, centred=True)
        files[f"{index:03d}.txt"] = scene.caption + "\n"
    return files


def write_dataset(folder: Path, dataset: Files) -> None:
    """Nothing that is there is replaced."""
    for name, content in dataset.items():
        if not os.path.lexists(folder / name):
            with atomic(folder / name) as scratch:
                if isinstance(content, str):
                    scratch.write_bytes(content.encode())
                else:
                    content.save(scratch, "PNG", optimize=True)
