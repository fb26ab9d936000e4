"""Programs have fixed shapes. Where a model's text varies in length, its networks are given a long one and a mask."""

from latentsmith.compute.devices import Placement
from latentsmith.encoders.base import TextEncoder
from latentsmith.encoders.fixed_length import FixedLengthEncoder
from latentsmith.encoders.specs import TextEncoderSpec
from latentsmith.encoders.unpadded import UnpaddedEncoder
from latentsmith.events.jobs import note
from latentsmith.families.base import Denoiser, Family


def load_encoder(spec: TextEncoderSpec, placement: Placement) -> TextEncoder:
    encoder = spec.load(placement)
    if not isinstance(encoder, UnpaddedEncoder):
        return encoder
    if (rows := spec.shapes["hidden"][0]) < spec.most_tokens:
        note(f"The export reads {rows} tokens of a prompt with its template, where the model reads {spec.most_tokens}.")
    return FixedLengthEncoder(encoder, rows)


def load_denoiser(family: Family, placement: Placement) -> Denoiser:
    denoiser = family.load_denoiser(placement)
    return family.masked_denoiser_class(denoiser.network) if family.masked_denoiser_class else denoiser
