"""`export --to webgpu`."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

from latentsmith.compute.devices import explain_out_of_memory
from latentsmith.errors import LatentsmithError
from latentsmith.exporters.common.destination import check_destination
from latentsmith.exporters.common.integrity import size_on_disk
from latentsmith.exporters.common.rounding import report_survival
from latentsmith.exporters.common.sizes import distinct_sizes
from latentsmith.exporters.common.source import Source
from latentsmith.exporters.common.target import Target
from latentsmith.exporters.common.verdict import NOT_ASKED, Verdict
from latentsmith.exporters.settings import WebGPUSettings
from latentsmith.exporters.webgpu.builder import SiteBuilder
from latentsmith.exporters.webgpu.folder import MANIFEST_FILE, SITE_FOLDER
from latentsmith.exporters.webgpu.limits import check_sizes
from latentsmith.exporters.webgpu.manifest import MANIFEST, WEIGHTS, is_export, write_manifest
from latentsmith.exporters.webgpu.page import page_fields, write_index
from latentsmith.exporters.webgpu.prompts import choose_prompts
from latentsmith.exporters.webgpu.quantization import Depths, Quantizer
from latentsmith.exporters.webgpu.references import choose_references
from latentsmith.exporters.webgpu.verification import check_in_browser, record, verify_webgpu
from latentsmith.files.seals import seal


class WebGPUTarget(Target[WebGPUSettings]):
    runnable_name = "WebGPU"

    def prepare(self, settings: WebGPUSettings) -> str | None:
        return settings.device

    def write(self, source: Source, out: Path, settings: WebGPUSettings) -> dict[str, Any]:
        source.check_compilable("WebGPU", takes_masks=True)
        source.base.check_weights()  # The last network is reached only after minutes of work on the first.
        family, bits = source.family, 16 if settings.bits is None else settings.bits
        depths = Depths(bits, settings.text_encoder_bits, settings.denoiser_bits)
        sizes, url = distinct_sizes(family, settings.size), _folder_url(settings.weights_url)
        check_sizes(family, sizes)
        page = page_fields(source, settings.title, settings.trigger, settings.example)
        references = choose_references(source, sizes, settings.references)
        check_destination(out, source, depths.least_bytes(family), SITE_FOLDER)
        quantizer = Quantizer(family, depths, choose_prompts(page["triggers"], page["examples"]))
        with SITE_FOLDER.replacing(out) as scratch:
            with explain_out_of_memory("exporting", "Try a smaller --size, or --device cpu."):
                builder = SiteBuilder(
                    scratch, family, sizes, quantizer, family.placement(settings.device, "float32").device, references
                )
                fields = builder.build()
                write_index(scratch, page["name"])
                named = {"seal": MANIFEST_FILE.blank, "weightsUrl": url} | page
                write_manifest(scratch, source.description | named | fields)
                seal(scratch / MANIFEST)
            verdict = Verdict.of(reason=NOT_ASKED) if settings.no_verify else check_in_browser(scratch)
            verdict.require_no_faults()
            record(scratch, verdict)
            summary = {
                "sizes": list(map(list, sizes)),
                "bits": bits,
                "references": references.most,
                "bytes": size_on_disk(scratch),
            }
        if "denoiser" not in quantizer.outcomes:
            summary |= report_survival(source, torch.float16, "Raise the LoRA's strength, or train it for longer.")
        return summary | quantizer.report() | verdict.model_dump()

    recognises = staticmethod(is_export)
    verify = staticmethod(verify_webgpu)


def _folder_url(url: str | None) -> str:
    if url is None:
        return f"{WEIGHTS}/"
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = None
    if not url or not parts or parts.scheme not in ("", "http", "https") or parts.query or parts.fragment:
        raise LatentsmithError(
            f"--weights-url must be the address of a folder, such as https://example.com/cat/, not {url!r}."
        )
    if "@" in parts.netloc:
        raise LatentsmithError(
            f"--weights-url {url} has a login, which every visitor could read. Put the weights where none is needed."
        )
    return url.rstrip("/") + "/"
