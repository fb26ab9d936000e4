"""The two kinds of encoding work. Each can be sent to another machine, and holds no weights until it runs there."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image

from latentsmith.compute.cuda_memory import configure_allocator
from latentsmith.compute.devices import Placement, dtype_name
from latentsmith.compute.threads import WORKERS, fan_out, map_ahead
from latentsmith.data import images
from latentsmith.data.dataset import Unit
from latentsmith.data.files import UnusableError
from latentsmith.data.records import Sample, Skipped
from latentsmith.encoders.autoencoder import Autoencoder
from latentsmith.encoders.base import Illustrated
from latentsmith.encoders.specs import TextModel
from latentsmith.precompute.autotuner import AutotunedEncoder
from latentsmith.precompute.batch_encoder import BatchEncoder, Encode, Item
from latentsmith.precompute.dataset_scan import MASK, ImageEntry, ReferencedCaption, files_of, image_digest
from latentsmith.precompute.transfers import Tensors, upload
from latentsmith.store.namespace import Namespace, Store
from latentsmith.store.writer import Writer
from latentsmith.weights.component import Component, keep_variants
from latentsmith.weights.memory_plan import EXACT, MemoryOptions, ParameterCounts, fit, measure_budget, place

CHANGED = "changed, or could not be read again, while it was being cached"
SHARED_ROWS = "shared-rows"  # The key of the rows that a text encoder gives every caption.
BATCH_PIXELS, MAX_IMAGES = 2 * 1024 * 1024, 32  # The most that one batch holds on a GPU.
BATCH_VALUES, MAX_CAPTIONS = 64 * 2**20, 16
TASK_CAPTIONS = 16
TEXT_WORKING = 12  # Times the result. A language model keeps the output of every layer, and three are joined.
IMAGE_WORKING = 6  # Times the output of the VAE's first convolution: five by count, and one for cuDNN's work space.
EXACT_WEIGHTS = MemoryOptions(quantize="none")


class MissingEntry(NamedTuple):
    key: str
    value: Any  # A caption, or a position in the task's unit with one of that sample's images or captions.


class EncodeTask(NamedTuple):
    wanted: list[MissingEntry]
    unit: Unit | None = None


class EncodeResult(NamedTuple):
    key: str
    failure: str | None = None


@dataclass(frozen=True)
class Work(ABC):
    """The encoding of one kind of entry into a store. With no `batch_size`, that suits the device."""

    store: Store
    dtype: torch.dtype
    batch_size: int | None
    kind: ClassVar[str]
    stage: ClassVar[str]
    not_finite: ClassVar[str] = "is encoded to values that are not finite, even in float32"

    @abstractmethod
    def recipe(self) -> dict[str, Any]: ...

    @abstractmethod
    def _components(self) -> list[Component]: ...

    @property
    @abstractmethod
    def working_bytes(self) -> int:
        """To encode one item."""

    @abstractmethod
    def _default_batch(self, is_cpu: bool) -> int:
        """On a CPU, one item is as fast as many, and no result then depends on what else was in its batch."""

    @abstractmethod
    def _load(self, placement: Placement) -> Encode: ...

    @abstractmethod
    def _items(self, tasks: Iterable[EncodeTask], devices: int) -> Generator[Item, None, None]:
        """An item's value is an `UnusableError` if it cannot be encoded."""

    def find_namespace(self) -> Namespace:
        return self.store.namespace(self.kind, self.recipe() | {"dtype": dtype_name(self.dtype)})

    @cached_property
    def namespace(self) -> Namespace:
        """One that the store has already is worth more than a smaller download."""
        keep_variants(self._components(), lambda: self.find_namespace().name in self.store.folders(self.kind))
        return self.find_namespace()

    def encoder(self, device: torch.device) -> BatchEncoder:
        configure_allocator(device)
        is_cpu = device.type == "cpu"
        size = self.batch_size or self._default_batch(is_cpu)
        item_bytes = 0 if self.batch_size or is_cpu else self.working_bytes
        return BatchEncoder(self._load, Placement(device, self.dtype), size, item_bytes)

    def run(
        self, encoders: Sequence[BatchEncoder], tasks: Iterable[EncodeTask], tag: str = ""
    ) -> Iterator[EncodeResult]:
        """Encode and store every wanted entry. All encoders share one stream, so one tar keeps them all busy."""
        with (
            Writer(self.namespace, tag) as writer,
            closing(self._items(tasks, len(encoders))) as items,
            closing(fan_out([encoder.run for encoder in encoders], items)) as results,
        ):
            for key, result in results:
                if isinstance(result, dict):
                    writer.add(key, result)
                yield EncodeResult(key, None if isinstance(result, dict) else str(result or self.not_finite))


@dataclass(frozen=True)
class LatentWork(Work):
    autoencoder: Autoencoder
    resolution: int  # The largest.
    kind, stage = "latents", "Encoding images"

    def recipe(self) -> dict[str, Any]:
        return self.autoencoder.recipe() | {"preprocessing": images.VERSION}

    def _components(self) -> list[Component]:
        return [self.autoencoder.component]

    def tensors(self, image: ImageEntry) -> dict[str, tuple[list[int], torch.dtype]]:
        """The shape and dtype of each that is stored."""
        vae = self.autoencoder
        cells = [side // vae.reduction for side in reversed(image.crop.size)]
        if image.slot == MASK:
            return {"mask": (cells, torch.uint8)}
        return dict.fromkeys(("mean", "std") if vae.sampled else ("mean",), ([vae.channels, *cells], self.dtype))

    def stored_bytes(self, image: ImageEntry) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.tensors(image).values())

    @property
    def working_bytes(self) -> int:
        vae = self.autoencoder
        side, channels = min(self.resolution, vae.tile or self.resolution), vae.widths
        return int(IMAGE_WORKING * channels[0] * side**2 * self.dtype.itemsize)

    def _default_batch(self, is_cpu: bool) -> int:
        return 1 if is_cpu else min(max(BATCH_PIXELS // self.resolution**2, 1), MAX_IMAGES)

    def _load(self, placement: Placement) -> Encode:
        encoder = AutotunedEncoder(self.autoencoder.load_encoder(placement), placement.device, not self.batch_size)

        def encode(arrays: list[Any]) -> list[Tensors]:
            pixels = upload(torch.from_numpy(np.stack(arrays)), placement.device)
            batch = encoder(pixels.permute(0, 3, 1, 2) / 127.5 - 1)
            return [{name: tensor[index] for name, tensor in batch.items()} for index in range(len(arrays))]

        return encode

    def _items(self, tasks: Iterable[EncodeTask], devices: int) -> Generator[Item, None, None]:
        return map_ahead(self._decode, (job for task in tasks for job in _read_again(task)), WORKERS, devices)

    def _decode(self, job: tuple[Sample | Skipped | None, str, ImageEntry]) -> Item:
        """On a worker thread, while the encoder runs."""
        sample, key, image = job
        try:
            pixels = _decode_again(sample, image, self.autoencoder.has_alpha and image.slot != MASK)
        except UnusableError as error:
            return Item(key, error)
        if image.slot == MASK:  # The mean brightness of each latent cell.
            return Item(key, {"mask": torch.tensor(np.asarray(pixels.convert("L").reduce(self.autoencoder.reduction)))})
        return Item(key, np.asarray(pixels), image.crop.size)


def _decode_again(sample: Sample | Skipped | None, image: ImageEntry, keeps_alpha: bool) -> Image.Image:
    """Only if its file is still the one that was planned."""
    blobs = {file.slot: file.blob for file in files_of(sample)} if isinstance(sample, Sample) else {}
    data = b""
    with suppress(UnusableError, KeyError):
        data = blobs[image.slot].read(images.MAX_BYTES)
    if image_digest(data) != image.digest:
        raise UnusableError(CHANGED)
    return images.decode_crop(data, image.crop, keeps_alpha)


def _read_again(task: EncodeTask) -> Iterator[tuple[Sample | Skipped | None, str, Any]]:
    """Each wanted record of the unit, or None where the unit now ends early. A tar is read no further than needed."""
    records, passed, record = iter(task.unit or ()), 0, None
    for key, (position, value) in task.wanted:
        if position >= passed:
            record, passed = next(islice(records, position - passed, None), None), position + 1
        yield record, key, value


@dataclass(frozen=True)
class CaptionWork(Work):
    text: TextModel
    memory_options: MemoryOptions = EXACT_WEIGHTS  # Its quantization is part of the recipe, so it must be decided.
    kind, stage = "text", "Encoding captions"
    not_finite = f"its caption {Work.not_finite}"

    def recipe(self) -> dict[str, Any]:
        quantize = self.memory_options.quantize
        return self.text.recipe() | ({} if quantize == "none" else {"quantize": quantize})

    def _components(self) -> list[Component]:
        return [encoder.files for encoder in self.text.encoders]

    def stored_bytes(self, captions: Iterable[str], count: int) -> int:
        """For `count` captions, judging by a thousand or so from all through them."""
        if not count:
            return 0
        values = self.text.stored_values(list(islice(captions, 0, None, max(count // 1000, 1))))
        return round(count * values) * self.dtype.itemsize

    def mean_values(self, captions: Sequence[str]) -> int:
        """Of a caption as it is read back. Where lengths vary, each counts as the longest of its quartile."""
        some = sorted(captions[:: max(len(captions) // 1000, 1)], key=len)
        size = math.ceil(len(some) / 4) or 1
        shapes = (self.text.shapes_for(some[start : start + size]) for start in range(0, len(some) or 1, size))
        return math.ceil(statistics.mean(sum(map(math.prod, each.values())) for each in shapes))

    @property
    def working_bytes(self) -> int:
        return TEXT_WORKING * sum(map(math.prod, self.text.shapes.values())) * self.dtype.itemsize

    def quantized_to_fit(self, options: MemoryOptions, device: torch.device, processes: int = 1) -> "CaptionWork":
        """Judged by the whole machine and not by what is free today, so that the next job finds these entries."""
        budget = measure_budget(device, options.memory, processes, idle=True).less(self.working_bytes)
        counts = ParameterCounts.of(self.text.meta_models().values())
        chosen = fit(counts, Placement(device, self.dtype), options, budget, EXACT)
        return replace(self, memory_options=replace(options, quantize=chosen.quantize))

    def tasks(self, wanted: Iterable[MissingEntry], held: Any) -> Iterator[EncodeTask]:
        if self.text.shares_rows and SHARED_ROWS not in held:
            yield EncodeTask([MissingEntry(SHARED_ROWS, None)])
        remaining = iter(wanted)
        while some := list(islice(remaining, TASK_CAPTIONS)):
            yield EncodeTask(some)

    def _default_batch(self, is_cpu: bool) -> int:
        if is_cpu:  # An unpadded caption has too few rows to keep a matrix product busy.
            return MAX_CAPTIONS if self.text.shares_rows or self.text.varies_in_length else 1
        return min(max(BATCH_VALUES // math.prod(self.text.shapes["hidden"]), 1), MAX_CAPTIONS)

    def _load(self, placement: Placement) -> Encode:
        if all(spec.can_be_quantized for spec in self.text.encoders):
            networks = self.text.meta_models().values()
            placement = place("text encoder", networks, placement, self.memory_options, EXACT, self.working_bytes)
        encoder = self.text.load(placement)
        return lambda captions: [encoder.shared_rows()] if captions == [None] else encoder.encode_for_store(captions)

    def _items(self, tasks: Iterable[EncodeTask], devices: int) -> Generator[Item, None, None]:
        jobs = (job for task in tasks for job in (_read_again(task) if task.unit else _as_items(task)))
        return map_ahead(self._illustrate, jobs, WORKERS, devices, only=lambda job: not isinstance(job, Item))

    def _illustrate(self, job: tuple[Sample | Skipped | None, str, ReferencedCaption]) -> Item:
        """On a worker thread. The references keep their alpha, as those that `sample` shows do."""
        sample, key, (text, references) = job
        try:
            return Item(key, Illustrated(text, [_decode_again(sample, each, True) for each in references]))
        except UnusableError as error:
            return Item(key, error)


def _as_items(task: EncodeTask) -> Iterator[Any]:
    """Plain captions, illustrated ones and the shared rows each have batches of their own."""
    return (Item(key, caption, type(caption).__name__) for key, caption in task.wanted)
