"""Writing a cached dataset out as the `shard-000000.pt` files that common training scripts read."""

import math
import posixpath
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

from latentsmith.data import names
from latentsmith.data.preparation import Preparation
from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.precompute.job import CacheJob
from latentsmith.precompute.manifest import Row, draw_latents
from latentsmith.runtime.files import PathLike, atomic, local_path, nearest_folder
from latentsmith.runtime.progress import note, progress_bar

SHARD_SAMPLES = 1000
MARKER = ".latentsmith-dump"
SHARD = r"shard-\d{6,}\.pt"


def claim_folder(location: PathLike) -> Path:
    """Shards that an earlier dump wrote are replaced. Anybody else's are not."""
    folder = local_path(location, "--output-dir")
    nearest_folder(folder / MARKER)
    if earlier_shards(folder) and not (folder / MARKER).exists():
        raise LatentsmithError(f"{folder} has shards that latentsmith did not write. Choose another folder.")
    return folder


def refuse_variety(preparation: Preparation) -> None:
    varied = [
        name
        for name in ("flip", "caption_variants", "shuffle_tags", "references", "masks")
        if getattr(preparation, name)
    ]
    if varied or len(preparation.resolution or ()) > 1:
        what = f"--{varied[0].replace('_', '-')}" if varied else "several resolutions"
        raise LatentsmithError(
            f"Shards hold one picture and one caption for each sample, so they cannot go with {what}."
        )


def earlier_shards(folder: Path) -> list[Path]:
    return [path for path in folder.glob("shard-*.pt") if re.fullmatch(SHARD, path.name)]


def room_to_reserve(job: CacheJob, folder: Path) -> int:
    """Refuse a disk too small for the shards, before any encoding. Return what they will take of the store's disk."""
    vae = job.family.autoencoder
    values = (job.pictures.resolution // vae.reduction) ** 2 * vae.channels + sum(
        map(math.prod, job.family.text.shapes.values())
    )
    size, freed = (
        len(job.plan) * values * torch.bfloat16.itemsize,
        sum(p.stat().st_size for p in earlier_shards(folder)),
    )
    if size > (free := shutil.disk_usage(nearest_folder(folder / MARKER)).free + freed):
        raise LatentsmithError(f"The shards would take {decimal(size)}, but {folder} has {decimal(free)} free.")
    return max(size - freed, 0) if job.store.shares_disk(folder) else 0


def dump(job: CacheJob, folder: Path, seed: int) -> None:
    """One shard is in memory at a time. A sample's draw from its posterior depends on its picture and the seed."""
    manifest, captions = job.manifest(), job.caption_reader()

    def record(row: Row) -> dict[str, Any]:
        entry = row.views[0].latents
        generator = torch.Generator().manual_seed((int(entry.key[:15], 16) + seed) % 2**63)
        latents = draw_latents(job.latents.shelf.read(entry), generator)
        return {"key": _key(row.name)} | job.family.dump_record(latents, captions.conditioning(row.captions[0]))

    with explain_os_errors(f"write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / MARKER).touch()
        for path in earlier_shards(folder):  # First, so that a killed dump never leaves a mixture of old and new.
            path.unlink()
    starts = range(0, len(manifest), SHARD_SAMPLES)
    with progress_bar("Writing shards", len(starts)) as bar:
        for number, start in enumerate(starts):
            records = [record(manifest[index]) for index in range(start, min(start + SHARD_SAMPLES, len(manifest)))]
            with atomic(folder / f"shard-{number:06d}.pt") as scratch, scratch.open("wb") as stream:
                torch.save(records, stream)
            del records
            bar.advance()
    note(f"Wrote {len(manifest):,} samples in {len(starts)} shard(s) to {folder}")


def _key(name: str) -> str:
    """WebDataset's key: the path within the tar or folder, without its extension."""
    parts = name.split("/")
    inside = max((index + 1 for index, part in enumerate(parts[:-1]) if names.has_suffix(part, names.TARS)), default=0)
    path = posixpath.join(*parts[inside:])
    return names.stem(path) if names.has_suffix(path, names.PICTURES) else path
