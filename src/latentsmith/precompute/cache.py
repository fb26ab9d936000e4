"""`cache`: put a dataset's latents and text embeddings in the store."""

from latentsmith.data.buckets import Buckets
from latentsmith.data.dataset import open_dataset
from latentsmith.families.registry import open_model
from latentsmith.precompute.job import CacheJob, CacheSummary, report_skipped
from latentsmith.runtime.files import PathLike
from latentsmith.store.shelf import Store


def cache(
    source: PathLike,
    model: PathLike,
    *,
    store: PathLike | None = None,
    resolution: int | None = None,
    square: bool = False,
    trigger: str | None = None,
    text: bool = True,
    vae: PathLike | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> CacheSummary:
    """Encode whatever the store lacks. A damaged tar or table raises, but only after all the rest is cached."""
    dataset = open_dataset(source, trigger=trigger)
    family = open_model(model, vae)
    buckets = Buckets(
        family.spec.resolution if resolution is None else resolution, family.autoencoder.reduction, square
    )
    with CacheJob(dataset, family, family.placement(device, dtype), buckets, Store(store)) as job:
        summary = job.run(text)
    report_skipped(summary)
    dataset.refuse_damage()
    return summary
