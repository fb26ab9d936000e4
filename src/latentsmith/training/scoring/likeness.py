"""`--score`: how like the subject a checkpoint's previews are, and how many nearly repeat a training image."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
from PIL import Image

from latentsmith.compute.devices import release_memory
from latentsmith.data.colour import to_srgb
from latentsmith.events.jobs import note, progress_bar
from latentsmith.store.entries import DamagedEntryError
from latentsmith.training.batches import Batches
from latentsmith.training.previews import Previews
from latentsmith.training.scoring.features import Dinov2, Features
from latentsmith.training.scoring.image_losses import one_row_each

NEAR_COPY = 0.9  # The cosine of two layouts. docs/figures.md says what falls on each side of it.
MOST_IMAGES, AT_ONCE = 128, 16


def compare(drawn: Features, trained: Features) -> dict[str, float]:
    """Likeness is DreamBooth's DINO score (Ruiz et al. 2023): the mean cosine of every pair."""
    nearest = (drawn.layout @ trained.layout.T).amax(1)
    return {
        "likeness": (drawn.subject @ trained.subject.T).mean().item(),
        "copies": int((nearest >= NEAR_COPY).sum()) / len(nearest),
    }


@dataclass
class LikenessScorer:
    """For the main process. A failure costs only the score."""

    model: str
    batches: Batches
    previews: Previews

    def scores(self, step: int) -> dict[str, float]:
        """Of the previews that have a trigger, or of all if none has."""
        triggers = [each.casefold() for each in self.batches.settings.triggers]
        prompts = dict(zip(self.previews.paths(step), self.previews.prompts, strict=True))
        paths = [path for path, prompt in prompts.items() if any(each in prompt.casefold() for each in triggers)]
        paths = paths or list(prompts)
        if self._reference is None or not all(path.exists() for path in paths):
            return {}
        network, trained = self._reference
        try:
            images = []
            for path in paths:
                with Image.open(path) as image:
                    images.append(to_srgb(image))
            return compare(network(images), trained)
        except Exception as error:
            note(f"The previews of step {step} were not scored, and training goes on: {error}")
            return {}

    @cached_property
    def _reference(self) -> tuple[Dinov2, Features] | None:
        if not self.previews.every:
            note("--score scores the previews, so it does nothing with --preview-every 0.")
            return None
        try:
            network = Dinov2(self.model)
            return network, network(self._training_images())
        except DamagedEntryError:
            raise
        except Exception as error:  # No connection, no memory, or anything else.
            note(f"Training goes on without --score. {error}")
            return None
        finally:
            release_memory()

    def _training_images(self) -> Iterator[Image.Image]:
        """Decoded from the store, since a copy has the crop and the VAE's flaws too.

        No tile is larger than a default preview, so this takes no more memory than one does.
        """
        order, previews = self.batches.order, self.previews
        rows = one_row_each(order.manifest, order.subject[~np.isin(order.subject, order.held_out)])
        views = list(islice((view for row in rows for view in order.manifest[row].views), MOST_IMAGES))
        tile = previews.memory.vae_tile or previews.family.defaults.preview_resolution
        release_memory()
        with progress_bar("Reading the subject", len(views)) as bar:
            for start in range(0, len(views), AT_ONCE):
                latents = [self.batches.latents.read(view.latents)["mean"] for view in views[start : start + AT_ONCE]]
                for image in previews.decode([each[None].float() for each in latents], tile):
                    yield image
                    bar.advance()
