"""The file that says what an export holds. The runtime reads it as `WebManifest` of site/runtime/types.d.ts.

Only what Python reads back is modelled here, and none of this needs torch.
"""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field

from latentsmith.errors import LatentsmithError
from latentsmith.exporters.common.manifests import Name, parse_manifest

FORMAT = 2
MANIFEST, MODULE, VERIFICATION = "manifest.json", "latentsmith.js", "verification.json"
WEIGHTS, PROGRAMS, SHADERS = "weights", "programs", "shaders.json"
SITE = Path(__file__).parent / "site"
SHARD_BYTES = 24 * 2**20  # The strictest of the common static hosts takes 25 MiB.
BINDING_BYTES = 128 * 2**20  # WebGPU's default limit.
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class ShardEntry(BaseModel):
    sha256: Digest
    bytes: int = Field(gt=0, le=SHARD_BYTES)


def _fits_a_binding(shards: list[ShardEntry]) -> list[ShardEntry]:
    if sum(shard.bytes for shard in shards) > BINDING_BYTES:
        raise ValueError("it exceeds a binding")
    return shards


Shards = Annotated[list[ShardEntry], AfterValidator(_fits_a_binding)]


class StageEntry(BaseModel):
    cost: int = Field(ge=0, lt=2**63)
    check: dict[str, dict[str, Shards]]
    tokenizer: Shards = []
    pair: "StageEntry | None" = None


class ScheduleEntry(BaseModel):
    rows: Shards


class SizeEntry(BaseModel):
    schedules: dict[str, ScheduleEntry]
    denoiser: StageEntry
    sampler: StageEntry
    decoder: StageEntry
    image_encoder: StageEntry | None = Field(default=None, alias="imageEncoder")
    with_references: list[StageEntry] = Field(default=[], alias="withReferences")

    @property
    def stages(self) -> list[StageEntry]:
        own = (self.denoiser, *self.with_references, self.sampler, self.decoder, self.image_encoder)
        return [each for stage in filter(None, own) for each in (stage, stage.pair) if each]


class ShorteningEntry(BaseModel):
    distilled: Shards = []


class NetworkEntry(BaseModel):
    banks: list[Shards]
    table: list[ShardEntry]


class WebManifest(BaseModel):
    """An export's manifest.json. `files` has the digest of all but the shards, whose names are their digests."""

    format: Literal[1, 2]
    target: Literal["webgpu"]
    files: dict[Name, Digest]
    name: str = ""
    base: str = ""
    triggers: list[str] = []
    examples: list[str] = []
    weights_url: str = Field(alias="weightsUrl")
    networks: dict[str, NetworkEntry]
    encoders: list[StageEntry]
    sizes: list[SizeEntry] = Field(min_length=1)
    shortening: ShorteningEntry = ShorteningEntry()

    @property
    def stages(self) -> list[StageEntry]:
        return [*self.encoders, *(each for size in self.sizes for each in size.stages)]

    @property
    def shards(self) -> dict[str, ShardEntry]:
        """By their paths in the export."""
        lists = [each for network in self.networks.values() for each in (*network.banks, network.table)]
        lists += [table.rows for size in self.sizes for table in size.schedules.values()]
        lists += [self.shortening.distilled, *(stage.tokenizer for stage in self.stages)]
        lists += [each for stage in self.stages for tensors in stage.check.values() for each in tensors.values()]
        return {f"{WEIGHTS}/{shard.sha256}.bin": shard for each in lists for shard in each}

    @property
    def paths(self) -> list[str]:
        return [MANIFEST, VERIFICATION, *self.files, *self.shards]


def is_export(folder: Path) -> bool:
    """Whether it is, or was, an export: a damaged one should be reported as that."""
    return (folder / MODULE).is_file() or ((folder / MANIFEST).is_file() and (folder / PROGRAMS).is_dir())


def text_digest(path: Path) -> str:
    """Git on Windows changes line ends, which is no damage. No file that an export writes is too long for one read."""
    with path.open("rb") as stream:
        return hashlib.sha256(stream.read(SHARD_BYTES).replace(b"\r\n", b"\n")).hexdigest()


def write_manifest(folder: Path, fields: dict[str, Any]) -> None:
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path.parent != folder / WEIGHTS)
    files = {path.relative_to(folder).as_posix(): text_digest(path) for path in paths}
    manifest = {"format": FORMAT, "target": "webgpu", "files": files} | fields
    (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")


def read_manifest(folder: Path) -> WebManifest:
    if not is_export(folder):
        raise LatentsmithError(f"{folder} is not a WebGPU export. Make one with `latentsmith export --to webgpu`.")
    if not (folder / MANIFEST).exists():
        raise LatentsmithError(f"{folder} is not a whole export: it lacks {MANIFEST}. Copy it again, or export again.")
    return parse_manifest(folder / MANIFEST, WebManifest, FORMAT)
