"""`check`: all that `train` does before it loads a network, and a forecast of the rest."""

from contextlib import closing
from pathlib import Path
from typing import Any

from latentsmith.compute.devices import announce_devices, check_devices
from latentsmith.data.crops import CropConfig
from latentsmith.data.dataset import Dataset
from latentsmith.errors import LatentsmithError
from latentsmith.families.base import Family
from latentsmith.files.paths import PathLike, local_path, nearest_folder
from latentsmith.files.run_folder import RunFolder
from latentsmith.models.registry import open_named
from latentsmith.precompute.job import Subset, check_control_images
from latentsmith.precompute.plan import CachePlan
from latentsmith.preflight.contact_sheet import write_sheet
from latentsmith.preflight.dataset_audit import DatasetAudit
from latentsmith.preflight.dry_run import DryRun, collecting
from latentsmith.preflight.schedule import dataset_schedule, run_schedule
from latentsmith.preflight.settings import CheckKeywords
from latentsmith.preflight.summary import USUAL_MULTIPLE, USUAL_RESOLUTION, CheckSummary, Needs, TrainingForecast
from latentsmith.reports.pages import CHECK_PAGE
from latentsmith.settings import command
from latentsmith.training.config.defaults import resolve
from latentsmith.training.config.earlier_runs import gather_run_settings
from latentsmith.training.distributed import DistributedContext
from latentsmith.training.optimizers import check_optimizer
from latentsmith.training.resume import recorded_config, recorded_dtype
from latentsmith.training.setup import open_datasets
from latentsmith.training.variants import keep_run_variants, recorded_inputs


@command(CheckKeywords, "source", "model", read=dict)
def check(keywords: dict[str, Any]) -> CheckSummary:
    """Say what `train` would find, download, write and need with the same arguments. No weights are loaded.

    `report` is an HTML file for a contact sheet of the crops. What would stop training is listed in `problems`.
    """
    report, config = keywords.pop("report", None), keywords.pop("config", None)
    given = gather_run_settings(keywords, config, needs=())
    sheet = None if report is None else _report_path(report)
    run = RunFolder(local_path(given.out, "--out")) if given.out else None
    datasets = open_datasets(given, recorded_inputs(run) if run else None)
    family = None
    if given.model:
        family = open_named(given, resumed=recorded_config(run) if run else None)
        placement = family.placement(given.device, given.dtype or (recorded_dtype(run) if run else None))
        announce_devices([placement.device], placement.dtype)
        settings = resolve(given, family, placement)
        check_optimizer(settings.optimizer, placement.device)
        given = settings.flat
    with closing(CachePlan()) as plan:
        subsets, problems = [_subset(dataset, family) for dataset in datasets], list[str]()
        audit = DatasetAudit(subsets, plan, family.text if family else None)
        for number, dataset in enumerate(datasets):
            with collecting(problems):
                dataset.refuse_damage(plan.skipped(number))
                if number not in plan.subset_sizes():
                    raise dataset.nothing_usable(plan.skipped(number))
                check_control_images(number, dataset, plan)
        findings, needs = audit.findings(), Needs(download=None, disk=None, memory=None)
        schedule = TrainingForecast(held_out=[], steps_per_epoch=None, steps=None, recipe={})
        if family:
            with collecting(problems):
                check_devices(given.device)
            with collecting(problems):
                if run:
                    keep_run_variants(run, settings, family, placement, DistributedContext(placement.device))
            dry = DryRun(audit, family, settings, placement, run, problems)
            needs = dry.needs()
            schedule = run_schedule(subsets, dry.order, dry.settings) if dry.order else schedule
        elif not problems:
            with collecting(problems):
                schedule = dataset_schedule(subsets, plan, given)
        page, crops = str(sheet) if sheet else None, [each.crop_config.identity() for each in subsets]
        summary = CheckSummary(
            **findings, **schedule, **needs, crops=crops, model=given.model, problems=problems, report=page
        )
        if sheet:
            write_sheet(sheet, audit, summary)
    return summary


def _report_path(report: PathLike) -> Path:
    path = local_path(report, "--report")
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise LatentsmithError(f"--report writes a web page, and {report} is not a name for one. End it in .html.")
    nearest_folder(path)
    CHECK_PAGE.check(path)
    return path


def _subset(dataset: Dataset, family: Family | None) -> Subset:
    if family:
        return Subset.of(dataset, family)
    crop_config = CropConfig.of(dataset.preprocessing, USUAL_RESOLUTION, USUAL_MULTIPLE, takes_references=True)
    return Subset(dataset, crop_config)
