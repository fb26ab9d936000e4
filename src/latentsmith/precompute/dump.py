"""Writing a cached dataset out as the `shard-000000.pt` files that common training scripts read."""

import os
import posixpath
import re
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

from latentsmith.data import names
from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.events.jobs import note, progress_bar
from latentsmith.files import seals
from latentsmith.files.atomic import remove, rename
from latentsmith.files.locks import locked
from latentsmith.files.ownership import FileOutput
from latentsmith.files.paths import PathLike, local_path, nearest_folder
from latentsmith.precompute.job import CacheJob
from latentsmith.precompute.manifest import ManifestRow, sample_latents
from latentsmith.precompute.settings import CacheSettings
from latentsmith.store.entries import content_key

SHARD_SAMPLES = 1000
HEADROOM = 1.1  # Earlier shards stay until the new ones are whole, if the disk has this much of their size free.
MARKER = ".latentsmith-dump"
STAGE = ".latentsmith-unfinished"
EXTRAS = ("flip", "caption_variants", "shuffle_tags", "references", "masks")
SHARD = r"shard-\d{6,}\.pt"


def claim_folder(location: PathLike) -> Path:
    """Shards that an earlier dump wrote are replaced. Anybody else's are not, and would pass for part of this one."""
    folder = local_path(location, "--output-dir")
    nearest_folder(folder / MARKER)
    with explain_os_errors(f"read {folder}"):
        _check_shards(folder)
    return folder


def _shard(name: str, dataset: str, is_unsealed: Callable[[Path], bool] = lambda path: False) -> FileOutput:
    """Its seal has its name and its dataset, so a shard that was copied in from elsewhere is the user's."""
    return FileOutput("shard of this dump", "folder", f"{name.removesuffix('.pt')}-{dataset}", is_unsealed)


def _check_shards(folder: Path) -> None:
    if not (shards := earlier_shards(folder)):
        return
    first = seals.find_seal(shards[0]) if shards[0].is_file() else None

    def is_unsealed(path: Path) -> bool:
        """They were numbered without gaps, and all but the last were full."""
        place, number = shards.index(folder / path.name), int(path.stem.removeprefix("shard-"))
        follows = not place or (shards[place - 1].name, _count(shards[place - 1])) == (_name(number - 1), SHARD_SAMPLES)
        return not first and (folder / MARKER).exists() and follows and _count(path) > 0

    for path in shards:
        output = _shard(path.name, first.kind.rpartition("-")[2] if first else "", is_unsealed)
        if path.is_symlink() or not path.stat().st_size:
            raise output.refusal(path, "it is a link, or is empty")
        output.check(path)


def _count(path: Path) -> int:
    """The samples of an unsealed shard. A file that `torch.save` was given by name has that name for "archive"."""
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # Other people's files can raise nearly anything.
        archive.getinfo("archive/data.pkl")
        records = torch.load(path, "cpu", weights_only=True, mmap=True)
        return len(records) if all("key" in record for record in records) else 0
    return 0


def _name(number: int) -> str:
    return f"shard-{number:06d}.pt"


def check_dump_settings(settings: CacheSettings) -> None:
    """Refuse the settings that give anything but one image and one caption for every sample."""
    if settings.no_text or settings.part is not None:
        raise LatentsmithError("--output-dir writes whole samples in order, so it cannot go with --no-text or --part.")
    varied = [name for name in EXTRAS if getattr(settings, name)]
    if varied or len(settings.resolution or ()) > 1:
        what = f"--{varied[0].replace('_', '-')}" if varied else "several resolutions"
        raise LatentsmithError(f"Shards hold one image and one caption for each sample, so they cannot go with {what}.")


def earlier_shards(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("shard-*.pt") if re.fullmatch(SHARD, path.name))


def _size(job: CacheJob) -> int:
    vae = job.family.autoencoder
    latents = (job.images.resolution // vae.reduction) ** 2 * vae.channels
    text = job.captions.mean_values([sample.captions[0] for _, sample in islice(job.plan.samples(), SHARD_SAMPLES)])
    return len(job.plan) * (latents + text) * torch.bfloat16.itemsize


def bytes_to_reserve(job: CacheJob, folder: Path) -> int:
    """Refuse a disk too small for the shards, before any encoding. Return what they will take of the store's disk."""
    if job.shows_references:
        raise LatentsmithError("Shards hold one image for each sample, and this dataset has references too.")
    size, freed = _size(job), sum(path.stat().st_size for path in (*earlier_shards(folder), *folder.glob(f"{STAGE}/*")))
    if size > (free := shutil.disk_usage(nearest_folder(folder / MARKER)).free + freed):
        raise LatentsmithError(f"The shards would take {decimal(size)}, but {folder} has {decimal(free)} free.")
    return max(size - freed, 0) if job.store.shares_disk(folder) else 0


def dump(job: CacheJob, folder: Path, seed: int) -> None:
    """Shards get their places only when all are written, since some of them would pass for a whole dataset."""
    busy, stage = f"Another job is writing shards to {folder}. Wait for it, or choose another folder.", folder / STAGE
    with locked(folder / MARKER, busy), explain_os_errors(f"write to {folder}"):
        remove(stage)
        try:
            if _size(job) * HEADROOM > shutil.disk_usage(folder).free:
                _remove_earlier(folder)
            shards = _write_shards(job, stage, seed)
            _remove_earlier(folder)
            for name in reversed(shards):
                rename(stage / name, folder / name)
                seals.vouch_for(folder / name)
        finally:
            remove(stage)
    note(f"Wrote {len(job.plan):,} samples in {len(shards)} shard(s) to {folder}")


def _remove_earlier(folder: Path) -> None:
    """The first shard goes first, and comes last: while it is there, so are all the others."""
    _check_shards(folder)
    for path in earlier_shards(folder):
        remove(path)


def _write_shards(job: CacheJob, folder: Path, seed: int) -> list[str]:
    """One shard is in memory at a time. The noise in a sample's latents depends on its image and the seed."""
    manifest, captions = job.manifest(), job.caption_reader()

    def record(row: ManifestRow) -> dict[str, Any]:
        entry = row.views[0].latents
        generator = torch.Generator().manual_seed((int(entry.key[:15], 16) + seed) % 2**63)
        latents = sample_latents(job.latents.namespace.read(entry), generator)
        return {"key": _key(row.name)} | job.family.dump_record(latents, captions.conditioning(row.captions[0]))

    rows = range(len(manifest))
    dataset = content_key(seed, job.latents.namespace.name, manifest.table["content"].to_pylist())
    shards = {_name(n): rows[at : at + SHARD_SAMPLES] for n, at in enumerate(rows[::SHARD_SAMPLES])}
    with progress_bar("Writing shards", len(shards)) as bar:
        for name, indices in shards.items():
            _save([record(manifest[index]) for index in indices], folder / name, dataset)
            bar.advance()
    return list(shards)


def _save(records: list[dict[str, Any]], path: Path, dataset: str) -> None:
    """The seal is the comment of the zip file, which ends with that comment's length."""
    output = _shard(path.name, dataset)
    with output.replacing(path) as scratch, scratch.open("wb") as stream:
        torch.save(records, stream)
        stream.seek(-2, os.SEEK_END)
        stream.write(len(output.blank).to_bytes(2, "little") + output.blank.encode())


def _key(name: str) -> str:
    """WebDataset's key: the path within the tar or folder, without its extension."""
    parts = name.split("/")
    inside = max((index + 1 for index, part in enumerate(parts[:-1]) if names.has_suffix(part, names.TARS)), default=0)
    path = posixpath.join(*parts[inside:])
    return names.stem(path) if names.has_suffix(path, names.IMAGES) else path
