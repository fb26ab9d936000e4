"""Taking a run folder, and making sure that going on with it gives the run that it would have been."""

import filecmp
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow.parquet
import tomli_w

from latentsmith.errors import LatentsmithError, explain_os_errors, some
from latentsmith.events.jobs import also_stopping, note
from latentsmith.files.atomic import write_atomically
from latentsmith.files.locks import GLANCE_SECONDS, locked
from latentsmith.files.ownership import free_name, leaving_alone
from latentsmith.files.paths import is_url
from latentsmith.files.run_folder import FORMAT, RUN_CONTENTS, RunFolder
from latentsmith.files.run_weights import BEST
from latentsmith.files.text import well_formed
from latentsmith.precompute.manifest import Manifest
from latentsmith.redaction import PROMPTS, without_secrets
from latentsmith.sampling.request import parse_loras
from latentsmith.training.checkpoints import Borrowed, Checkpoint, refuse_newer_checkpoints
from latentsmith.training.config.earlier_runs import recorded_config as recorded_config
from latentsmith.training.config.recipes import recorded_settings
from latentsmith.training.config.settings import (
    IN_EPOCHS,
    NONE,
    AdapterSettings,
    OutputSettings,
    PreviewSettings,
    TrainSettings,
)
from latentsmith.training.run_files import CONFIG, MANIFEST, adopt_unsealed_model

# These say where things are. The dataset and the weights are compared by content instead.
PLACES = (
    *("source", "metadata_file", "references", "masks", "regularisation", "init_lora", "preview_reference"),
    *("model", "vae", "text_encoder", "model_yaml", "models_dir", "training_adapter", "out", "store"),
)
# These say how the same result is reached.
MACHINERY = ("device", "parallel", "memory", "gradient_checkpointing", "offload", "offload_text", "no_text", "compile")
# These say what is shown, measured and kept, and change no weight.
OBSERVING = tuple(name for name in (*PreviewSettings.model_fields, *OutputSettings.model_fields) if name not in PLACES)


def refuse_other_files(run: RunFolder) -> None:
    with explain_os_errors(f"use {run.path} as the run folder"):
        if run.path.is_file():
            raise LatentsmithError(f"{run.path} is a file, and --out names a run folder.")
        # A run that ended while it was caching has left only its lock and its events.
        names = [name for name in RUN_CONTENTS if name != run.events.name or not run.lock.exists()]
        if run.read_config() is None and (taken := [name for name in names if (run.path / name).exists()]):
            raise LatentsmithError(
                f"{run.path} is not a run, and training would overwrite its {some(taken)}. Choose another --out."
            )
    refuse_newer_checkpoints(run.checkpoints)


@contextmanager
def claim(run: RunFolder) -> Iterator[None]:
    """Hold the folder for one job, which its stop file can end."""
    refuse_other_files(run)
    busy = f"Another job is training in {run.path}. Wait for it, or choose another --out."
    with locked(run.lock, busy, 10 * GLANCE_SECONDS) as is_held:
        if not is_held:
            note(f"The disk of {run.path} has no locks, so nothing will keep a second job out of it.")
        with explain_os_errors(f"remove {run.stop}"):
            run.stop.unlink(missing_ok=True)  # It was meant for an earlier job.
        with also_stopping(lambda: os.path.exists(run.stop)):
            yield


def recorded_dtype(run: RunFolder) -> str | None:
    """Its next device may have another default."""
    return (recorded_config(run) or {}).get("dtype")


def refuse_to_overwrite(run: RunFolder) -> None:
    """For a run with no checkpoint, which would start again from nothing."""
    if trained := next((path for path in (run.lora, run.model) if path.exists()), None):
        start = "--init-lora" if trained == run.lora else "--model"
        raise LatentsmithError(
            f"{run.path} has no checkpoint to resume from, and starting again would overwrite {trained.name}. "
            f"--from needs one too. Choose a new --out, and to go on from those weights give {start} {run.path}."
        )


def _advice(run: RunFolder) -> str:
    return f"To go on with the change as a new run, give --from {run.path} and a new --out."


def changed_weights(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The settings that differ and decide which weights are trained, or their scale."""
    names = [name for name in AdapterSettings.model_fields if name != "init_lora" and before[name] != now[name]]
    return names + ["text_encoder_lr"] * (not before["text_encoder_lr"] and bool(now["text_encoder_lr"]))


def check_settings(run: RunFolder, settings: TrainSettings, checkpoint: Checkpoint, batch_size: int) -> TrainSettings:
    """Return them with what the run chose. `batch_size` is that of all processes together.

    What is given in epochs, or as a share of the run, is passed over, and is checked once it has been counted in steps.
    """
    if isinstance(checkpoint, Borrowed):
        return check_length(settings, checkpoint)
    before: dict[str, Any] = recorded_flat(run).model_dump() | {"batch_size": int(checkpoint.inputs["batch size"])}
    before["w8a8"] = before["w8a8"] or "off"
    processes = batch_size // settings.batch_size
    settings = settings.model_copy(update=recorded_settings(settings, before, processes))
    batch_size = settings.batch_size * processes
    chosen = {name: before[name] for name in ("quantize", "quantize_text", "w8a8") if getattr(settings, name) is None}
    chosen["init_lora"] = _check_start(run, before["init_lora"], settings.init_lora)
    chosen["from_run"] = _check_origin(run, before["from_run"], settings.from_run)
    chosen["training_adapter"] = _check_adapter(run, before["training_adapter"], settings.training_adapter)
    if before["init_lora"] and before["alpha"] / before["rank"] == (settings.alpha or settings.rank) / settings.rank:
        chosen |= {name: before[name] for name in ("rank", "alpha")}  # The file's, which may not be the flags'.
    unknown = {name for pair in IN_EPOCHS.items() if getattr(settings, pair[1]) for name in pair}
    unknown |= {"warmup"} if 0 < settings.warmup < 1 else set()
    now = settings.model_dump() | chosen | {"batch_size": batch_size}
    reshaped, now, before = changed_weights(before, now), _without_places(now), _without_places(before)
    changes = [
        f"{name} was {before[name]!r} and is now {value!r}"
        + (" over all processes" if name == "batch_size" and settings.parallel else "")
        for name, value in now.items()
        if value != before[name] and name not in unknown and not (name == "steps" and value > before[name])
    ]
    if changes:
        advice = f"Not even --from can change {some(reshaped)}, so choose a new --out." if reshaped else _advice(run)
        raise LatentsmithError(
            f"{run.path} was started with other settings: {'; '.join(changes)}. A run may take more steps, and change "
            f"its previews, saving and logging. To resume it as it is, give only --out {run.path}. {advice}"
        )
    return settings.model_copy(update=chosen)


def check_length(settings: TrainSettings, checkpoint: Borrowed) -> TrainSettings:
    if not settings.epochs and settings.steps <= checkpoint.step:
        raise LatentsmithError(
            f"--from starts at step {checkpoint.step:,}, and the new run would end at step {settings.steps:,}. "
            "--steps and --epochs count from the start of the first run, so give more."
        )
    return settings


def _check_origin(run: RunFolder, recorded: str | None, given: str | None) -> str | None:
    """The run that this one started from is not read again, and may be gone. It is recorded as RUN@STEP."""
    name, _, step = (recorded or "").rpartition("@")
    if given is None or given == recorded:
        return recorded
    if step.isdecimal():
        origin = RunFolder(Path(name))
        is_named = given == f"{name}@{BEST}" or Path(given) in (origin.path, origin.lora, origin.model)
        if is_named or Path(given).is_relative_to(origin.checkpoint(int(step))):
            return recorded
    raise LatentsmithError(
        f"{run.path} was started {f'from {recorded}' if recorded else 'with no --from'}, and would resume from its own "
        f"checkpoint. Leave out --from to resume, or choose a new --out to start from {given}."
    )


def _check_adapter(run: RunFolder, recorded: str | None, given: str | None) -> str | None:
    """Whether it is the same one is told by its content, with the model's."""
    had_none = recorded in (None, NONE)
    if given and (given == NONE) != had_none:
        raise LatentsmithError(
            f"{run.path} was started with {'no training adapter' if had_none else f'the training adapter {recorded}'}. "
            f"Leave out --training-adapter to resume. {_advice(run)}"
        )
    return given if given and not had_none else recorded


def _check_start(run: RunFolder, recorded: str | None, given: str | None) -> str | None:
    """The LoRA that a run started from is not read again. Naming another would be ignored, so it is refused."""
    if given is None or without_secrets(given) == without_secrets(recorded or ""):
        return recorded
    if recorded:
        [(file, strength)] = parse_loras(given)
        try:
            [(first, first_strength)] = parse_loras(recorded)
        except LatentsmithError:
            note(f"{run.path} started from {recorded}, which is gone. It resumes, and does not read {given}.")
            return recorded
        if strength == first_strength and filecmp.cmp(file, first, shallow=False):
            return given
    start = f"from {recorded}" if recorded else "with no --init-lora"
    raise LatentsmithError(
        f"{run.path} was started {start}, and would resume from its own checkpoint. "
        f"Leave out --init-lora to resume, or to go on with --from. To start from {given}, choose a new --out."
    )


def recorded_flat(run: RunFolder) -> TrainSettings:
    """A setting that an older version did not record had its default. One that only a newer version has is refused."""
    config = run.read_config() or {}
    if unknown := sorted(config.keys() - TrainSettings.model_fields.keys()):
        raise LatentsmithError(
            f"{run.config} has settings that this version does not know: {some(unknown)}. "
            "If a newer latentsmith wrote it, upgrade to go on with the run."
        )
    try:
        return TrainSettings.given(**config)
    except LatentsmithError as error:
        raise LatentsmithError(f"In {run.config}, {error}") from error


def _without_places(table: dict[str, Any]) -> dict[str, Any]:
    return {
        name: list(map(_without_places, value)) if name == "datasets" else value
        for name, value in table.items()
        if name not in PLACES + MACHINERY + OBSERVING
    }


def check_model(run: RunFolder, checkpoint: Checkpoint, inputs: dict[str, str]) -> None:
    changed = [part for part, fingerprint in inputs.items() if checkpoint.inputs.get(part) != fingerprint]
    if isinstance(checkpoint, Borrowed):
        run, changed = checkpoint.lender, [part for part in changed if part == "denoiser"]
    if changed:
        other = "Not even --from can change the denoiser, but --init-lora takes a LoRA to a new --out on another."
        raise LatentsmithError(
            f"{run.path} was started with another model: its {some(changed)} changed. Use the model named "
            f"in {run.config}, as it was. {other if 'denoiser' in changed else _advice(run)}"
        )


def check_dataset(run: RunFolder, checkpoint: Checkpoint, fingerprint: str, manifest: Manifest) -> None:
    if isinstance(checkpoint, Borrowed) or checkpoint.inputs["dataset"] == fingerprint:
        return
    detail = ""
    with suppress(OSError, pyarrow.ArrowException, KeyError), run.manifest.open("rb") as stream:
        tables = pyarrow.parquet.ParquetFile(stream).read(["name", "content"]), manifest.table
        old, new = (table.select(["name", "content"]).to_pylist() for table in tables)
        before, after = (Counter(row["content"] for row in rows) for rows in (old, new))
        names = {row["name"] for row in old + new if before[row["content"]] != after[row["content"]]}
        detail = f" (added, removed or edited: {some(sorted(names))})"
    raise LatentsmithError(
        f"The dataset has changed since {run.path} was started{detail}. Put it back to resume. {_advice(run)}"
    )


def record(run: RunFolder, settings: TrainSettings, manifest: Manifest) -> None:
    """A config that the user has edited stays if it says the same. Otherwise they keep a copy of it."""
    recorded = _spelled_out(settings.model_dump(exclude={"out"}, exclude_none=True))
    with explain_os_errors(f"write {run.config}"):
        adopt_unsealed_model(run)
        is_edited = CONFIG.objection(run.config) is not None
        if not is_edited or _spelled_out(run.read_config()) != recorded:
            if is_edited:
                write_atomically(kept := free_name(run.config, "edited"), run.config.read_bytes())
                note(f"{run.config} has to record this job's settings. As you edited it, it is kept as {kept.name}.")
            with CONFIG.replacing(run.config, force=is_edited) as scratch:
                scratch.write_bytes(f"{tomli_w.dumps({'format': FORMAT} | recorded)}\n# {CONFIG.blank}\n".encode())
    names = pyarrow.array(map(without_secrets, manifest.table["name"].to_pylist()), manifest.table["name"].type)
    table = manifest.table.set_column(manifest.table.column_names.index("name"), "name", names)
    with leaving_alone(), MANIFEST.replacing(run.manifest) as scratch, scratch.open("wb") as stream:
        pyarrow.parquet.write_table(table.replace_schema_metadata(MANIFEST.tag), stream, compression="zstd")


def _spelled_out(value: Any, name: str = "") -> Any:
    """URLs lose their secrets. TOML cannot hold the stray bytes of a path that is not UTF-8."""
    if isinstance(value, dict):
        return {key: _spelled_out(each, key) for key, each in value.items()}
    if isinstance(value, list):
        return [_spelled_out(each, name) for each in value]
    if isinstance(value, str):
        return well_formed(without_secrets(value) if is_url(value) and name not in PROMPTS else value)
    return value
