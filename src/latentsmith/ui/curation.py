"""What can be done to a dataset: writing a caption, replacing words in many, and leaving images out."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from latentsmith.captioning.plan import MAX_NAME_BYTES, CaptionFolder
from latentsmith.data import captions, left_out
from latentsmith.data.files import fold
from latentsmith.data.records import Skipped
from latentsmith.errors import LatentsmithError, some
from latentsmith.files.text import well_formed
from latentsmith.ui.edits import Change, EditHistory, bytes_in
from latentsmith.ui.listing import ListedImage, Listing
from latentsmith.ui.pages import counted, without_tokens
from latentsmith.ui.workspace import Workspace


class ChangedMeanwhileError(LatentsmithError):
    """`caption` is what the file holds now."""

    def __init__(self, name: str, caption: str) -> None:
        super().__init__(f"The caption of {name} was changed on the disk meanwhile, so yours is not saved.")
        self.caption = caption


class Curation:
    """For one action, since it lists each folder once."""

    def __init__(self, workspace: Workspace, listing: Listing) -> None:
        self._listing, self._history = listing, EditHistory(workspace, listing.path)
        self._folder = cache(CaptionFolder)

    def write_caption(self, listed: ListedImage, was: str, text: str) -> str:
        """`was` is the caption that the user saw. Gives the caption as it is now read."""
        path, before = self._caption_file(listed)
        if (now := listed.caption()) == captions.tidy(text):
            return now
        change = Change(path, before, _encoded(listed.name, text))
        is_seen = captions.tidy(without_tokens(now)) == captions.tidy(was)
        if not is_seen or self._history.apply(f"the caption of {listed.name}", [change]):
            raise ChangedMeanwhileError(listed.name, listed.caption())
        listed.read_again()
        return listed.caption()

    def replace(self, images: Iterable[ListedImage], find: re.Pattern[str], new: str) -> str:
        """Says what it did."""
        changes, refused = {}, []
        for listed in (each for each in images if find.search(each.caption())):
            try:
                path, before = self._caption_file(listed)
                if (text := find.sub(lambda _: new, now := listed.caption())) != now:
                    changes[listed.name] = Change(path, before, _encoded(listed.name, text))
            except LatentsmithError:
                refused.append(listed.name)
        left = self._history.apply(f"replacing in {counted(len(changes), 'caption')}", list(changes.values()))
        for name in changes:
            self._listing.images[name].read_again()
        said = f"Replaced in {counted(len(changes) - len(left), 'caption')}."
        said += f" Not where the caption is in a table or cannot be written: {some(refused, 3)}." * bool(refused)
        return said + f" Changed on the disk meanwhile, and left so: {some(left, 3)}." * bool(left)

    def leave_out(self, images: list[ListedImage], is_out: bool) -> str:
        """Or put them back. No image is moved: each folder has a list that training reads."""
        by_folder = defaultdict[Path, list[str]](list)
        for image in filter(None, (each.image for each in images)):
            if "\n" in image.name:
                raise LatentsmithError(f"{image.name!r} has a line break in its name. Rename it.")
            by_folder[Path(image.parent.path)].append(well_formed(image.name))
        changes = []
        for folder, chosen in by_folder.items():
            before, folded = bytes_in(path := folder / left_out.LIST), set(map(fold, chosen))
            listed = [name for name in left_out.listed_in(folder) if fold(name) not in folded] + chosen * is_out
            changes.append(Change(path, before, "".join(f"{name}\n" for name in listed).encode() or None))
        which = images[0].name if len(images) == 1 else counted(sum(map(len, by_folder.values())), "image")
        if self._history.apply(f"{'leaving out' if is_out else 'putting back'} {which}", changes):
            raise LatentsmithError(f"{left_out.LIST} was changed on the disk meanwhile. Try again.")
        return f"{'Left out' if is_out else 'Put back'} {which}."

    def _caption_file(self, listed: ListedImage) -> tuple[Path, bytes | None]:
        """The one that training reads first for this image alone, and what it holds. It need not be there yet."""
        if not listed.files:
            raise LatentsmithError(f"The caption of {listed.name} is in a table. Edit it there.")
        image, extension = listed.files.image, listed.files.extension
        endings = [extension] if extension else [".txt", ".caption"]
        own = [self._folder(image.parent, ending).caption_name(image.name) for ending in endings]
        listed.read_again(*(image.parent / name for name in own))
        # It may be in another folder, as `captions/a.txt` is for `images/a.jpg`.
        file = next((each for each in listed.sidecars[:1] if each.name in own), image.parent / own[0])
        path = Path(file.path)
        if len(os.fsencode(path.name)) > MAX_NAME_BYTES or path.suffix.lower() == ".json":
            raise LatentsmithError(f"No caption is written as {path.name}, which is too long a name, or is JSON.")
        if path.is_symlink() or (path.exists() and not (path.is_file() and os.access(path, os.W_OK))):
            raise LatentsmithError(f"{path} is read-only, a link or a folder, so it is left as it is.")
        if isinstance(listed.item, Skipped):
            raise LatentsmithError(f"Nothing is saved for {listed.name}, since {listed.item.reason}.")
        return path, bytes_in(path)


def _encoded(name: str, text: str) -> bytes:
    if len(data := f"{captions.tidy(text)}\n".encode()) > captions.MAX_BYTES:
        raise LatentsmithError(f"The caption of {name} is over {captions.MAX_BYTES // 10**6} MB, which is the most.")
    return data
