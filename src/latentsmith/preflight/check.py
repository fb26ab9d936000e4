"""`check`: all that `train` does before it loads a network, and a forecast of the rest."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from latentsmith.data.dataset import Dataset
from latentsmith.data.framing import Framing
from latentsmith.errors import LatentsmithError
from latentsmith.families.base import Family
from latentsmith.families.registry import open_model
from latentsmith.precompute.job import Subset
from latentsmith.precompute.plan import Plan
from latentsmith.preflight.disk import Need, folder_bytes, predict_disk, shortfalls
from latentsmith.preflight.dry_job import DryJob
from latentsmith.preflight.memory import Forecast
from latentsmith.preflight.sheet import write_sheet
from latentsmith.preflight.summary import CheckSummary
from latentsmith.preflight.survey import Survey
from latentsmith.runtime.devices import Placement
from latentsmith.runtime.files import PathLike, is_url, local_path, nearest_folder
from latentsmith.training.batches import Order
from latentsmith.training.config_files import gather_settings
from latentsmith.training.memory import Load
from latentsmith.training.preparing import PREVIEW_CANDIDATES, cache_job, open_datasets
from latentsmith.training.previews import Wanted
from latentsmith.training.resolving import resolve
from latentsmith.training.settings import TrainSettings
from latentsmith.training.sizes import predict_run
from latentsmith.training.targets import choose_targets
from latentsmith.training.team import Team

USUAL_RESOLUTION, USUAL_MULTIPLE = 1024, 8  # With no model.


def check(
    source: PathLike | None = None,
    model: PathLike | None = None,
    *,
    report: PathLike | None = None,
    config: PathLike | None = None,
    **settings: Any,
) -> CheckSummary:
    """Say what `train` would find, download, write and need with the same arguments. No weights are loaded.

    `report` is an HTML file for a contact sheet of the crops. What would stop training is listed in `problems`.
    """
    given = gather_settings({"source": source, "model": model} | settings, config, needs=())
    sheet, datasets = None if report is None else _report_path(report), open_datasets(given)
    family = None
    if given.model:
        family = open_model(given.model, given.vae, text_encoder=given.text_encoder or (), model_yaml=given.model_yaml)
        placement = family.placement(given.device, given.dtype)
        given = resolve(given, family, placement, Team(placement.device))
    with closing(Plan()) as plan:
        survey = Survey([_subset(dataset, family) for dataset in datasets], plan)
        findings = survey.findings(family.text if family else None)
        summary = CheckSummary(
            **findings, problems=[], download=None, disk=None, memory=None, report=str(sheet) if sheet else None
        )
        for number, dataset in enumerate(datasets):
            with _noted(summary):
                dataset.refuse_damage(plan.skipped(number))
                if number not in plan.subset_sizes():
                    raise dataset.nothing_usable(plan.skipped(number))
        if family:
            _add_needs(summary, survey, family, given, placement)
        if sheet:
            write_sheet(sheet, survey, summary)
    return summary


def _report_path(report: PathLike) -> Path:
    path = local_path(report, "--report")
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise LatentsmithError(f"--report writes a web page, and {report} is not a name for one. End it in .html.")
    nearest_folder(path)
    return path


def _subset(dataset: Dataset, family: Family | None) -> Subset:
    if family:
        return Subset.of(dataset, family)
    return Subset(dataset, Framing.of(dataset.preparation, USUAL_RESOLUTION, USUAL_MULTIPLE, takes_references=True))


@contextmanager
def _noted(summary: CheckSummary) -> Iterator[None]:
    """One fault should not hide the next."""
    try:
        yield
    except LatentsmithError as error:
        summary["problems"] += [str(error)] * (str(error) not in summary["problems"])


def _add_needs(
    summary: CheckSummary, survey: Survey, family: Family, settings: TrainSettings, placement: Placement
) -> None:
    has_sound_weights = False
    with _noted(summary):
        family.check_weights()
        has_sound_weights = True
    downloads = []
    with _noted(summary):
        downloads = [each for each in family.downloads().values() if each.bytes]
    summary["download"] = sum(each.bytes for each in downloads)
    needs = [
        Need("a download", each.folder, each.bytes, "HF_HOME chooses where downloads go.")
        for each in downloads
        if each.folder
    ]
    if len(survey.plan.subset_sizes()) == len(survey.subsets):
        with _noted(summary):
            needs += _forecast(summary, survey, family, settings, placement, has_sound_weights)
    summary["problems"] += shortfalls(needs)


def _forecast(
    summary: CheckSummary,
    survey: Survey,
    family: Family,
    settings: TrainSettings,
    placement: Placement,
    has_sound_weights: bool,
) -> Sequence[Need]:
    wanted, team = Wanted(family, settings), Team(placement.device)
    job = cache_job(list(survey.subsets), family, settings, placement, team, wanted.prompts)
    with DryJob(job, survey.plan, has_sound_weights) as dry:
        manifest, ranks = dry.manifest(), choose_targets(family, settings).ranks
        order = Order(manifest, settings, team.size)
        previews = (
            wanted.sizes([manifest[int(row)] for row in order.subject[:PREVIEW_CANDIDATES]])
            if settings.preview_every
            else []
        )
        run, out = predict_run(family, settings, ranks, manifest, previews), local_path(settings.out or ".", "--out")
        summary["disk"] = disk = predict_disk(dry, max(run.final - (folder_bytes(out) if settings.out else 0), 0))
        encodes = frozenset(kind for kind, size in (("latents", disk["latents"]), ("text", disk["text"])) if size)
        load = Load.heaviest(order, settings)
        summary["memory"] = Forecast(family, dry, settings, placement.device, ranks, load, previews, encodes).summary()
    needs = [Need("the run", out, disk["run"] + run.spare, "Choose another --out, or fewer --keep-loras.")]
    if encodes and not is_url(dry.store.location):
        advice = "Choose another --store, or keep no text in it with --no-text."
        needs.append(Need("the store", Path(dry.store.location), disk["store"], advice))
    return needs
