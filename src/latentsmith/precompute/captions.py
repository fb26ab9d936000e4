"""Reading captions' conditioning back from the store."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from latentsmith.encoders.base import Conditioning, restore
from latentsmith.precompute.work import SHARED_ROWS
from latentsmith.store.entries import Entry
from latentsmith.store.index import Index
from latentsmith.store.shelf import Shelf


@dataclass(frozen=True)
class CaptionReader:
    """Gives the whole padded tensors, whatever rows the store left out."""

    shelf: Shelf
    shared: Entry | None

    @classmethod
    def of(cls, index: Index) -> Self:
        return cls(index.shelf, index[SHARED_ROWS] if SHARED_ROWS in index else None)  # noqa: SIM401

    @cached_property
    def _shared_rows(self) -> Conditioning:
        return self.shelf.read(self.shared) if self.shared else {}

    def read(self, entry: Entry) -> Conditioning:
        return restore(self.shelf.read(entry), self._shared_rows)
