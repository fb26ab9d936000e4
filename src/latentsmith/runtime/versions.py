"""Refusing what a later version wrote."""

from latentsmith.errors import LatentsmithError


def refuse_newer(what: object, found: object, known: int) -> None:
    if str(found) != str(known):
        raise LatentsmithError(
            f"{what} was written by a newer latentsmith: its format is {found!s:.20}, and this version reads "
            f"format {known}. Upgrade latentsmith to use it."
        )
