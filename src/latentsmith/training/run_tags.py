"""How a run trained its LoRA, under the keys and in the forms that kohya's trainers write.

It all follows from what a resumed run must keep the same. So it has no dates, folders or facts of the machine, and the
file's bytes do not depend on where the run was, or on whether it was interrupted.
"""

import json
import math
from collections import Counter
from typing import Any

import numpy as np
import pyarrow.compute

from latentsmith.files.paths import file_stem
from latentsmith.lora.metadata import MAX_TAG_LENGTH, RESOLUTION
from latentsmith.precompute.manifest import Indices
from latentsmith.redaction import shareable
from latentsmith.training.batches import SampleOrder
from latentsmith.training.config.settings import DatasetSettings, RunSettings

MAX_COUNTED = 20_000  # Images of a dataset whose tags are counted.
MAX_TAGS = 500
KOHYA_NAMES = {"float32": "no", "float16": "fp16", "bfloat16": "bf16", "cosine-restarts": "cosine_with_restarts"}


class RunTags:
    def __init__(self, settings: RunSettings, order: SampleOrder) -> None:
        self._epoch = order.steps_per_epoch
        facts = _settings_facts(settings, order) | _dataset_facts(settings.data.all_datasets, order)
        self._tags = {key: str(value) for key, value in facts.items() if value is not None}

    def at(self, step: int) -> dict[str, str]:
        return {"ss_steps": str(step), "ss_epoch": str(math.ceil(step / self._epoch))} | self._tags


def _settings_facts(settings: RunSettings, order: SampleOrder) -> dict[str, Any]:
    flat, tables = settings.flat, settings.data.all_datasets
    first = next(each for each in tables if not each.is_regularisation)
    side = max((side for each in tables for side in each.resolution or ()), default=None)
    return {
        RESOLUTION: side and f"{side}x{side}",
        "ss_resolution": side and (side, side),
        "ss_max_train_steps": flat.steps,
        "ss_num_epochs": math.ceil(flat.steps / order.steps_per_epoch),
        "ss_total_batch_size": order.batch_size * flat.accumulate,
        "ss_gradient_accumulation_steps": flat.accumulate,
        "ss_optimizer": flat.optimizer,
        "ss_learning_rate": flat.lr,
        "ss_unet_lr": flat.lr,
        "ss_text_encoder_lr": flat.text_encoder_lr or None,
        "ss_lr_scheduler": KOHYA_NAMES.get(flat.lr_schedule, flat.lr_schedule),
        "ss_lr_warmup_steps": flat.warmup,
        "ss_max_grad_norm": flat.max_grad_norm,
        "ss_mixed_precision": KOHYA_NAMES.get(flat.dtype or ""),
        "ss_noise_offset": flat.noise_offset or None,
        "ss_min_snr_gamma": flat.min_snr,
        "ss_timestep_sampling": flat.timesteps,
        "ss_seed": flat.seed,
        "ss_caption_dropout_rate": first.caption_dropout,
        "ss_shuffle_caption": bool(first.shuffle_tags),
        "ss_keep_tokens": first.keep_tags,
        "ss_flip_aug": first.flip,
        "ss_enable_bucket": not first.square,
        "ss_prior_loss_weight": next((each.weight for each in tables if each.is_regularisation), None),
        "latentsmith.trained_alpha": flat.alpha and f"{flat.alpha:g}",
        "latentsmith.preserve": flat.preserve or None,
    }


def _dataset_facts(tables: list[DatasetSettings], order: SampleOrder) -> dict[str, Any]:
    """A dataset is named as kohya's folders are, by its repeats and trigger. Counts of images include their repeats."""
    manifest = order.manifest
    by_content = pyarrow.compute.sort_indices(manifest.table["content"]).to_numpy().astype(np.int64)
    trained, subsets = by_content[~np.isin(by_content, order.held_out)], manifest.column("subset")
    folders: tuple[dict[str, Any], dict[str, Any]] = {}, {}  # The subject's, and those for regularisation.
    counts, frequencies = [0, 0], {}
    for number, table in enumerate(tables):
        own = trained[subsets[trained] == number]
        word = file_stem(table.trigger or ("class" if table.is_regularisation else "images"))
        for repeats in map(int, np.unique(order.repeats[own])):
            rows = _one_of_each_image(order, own[order.repeats[own] == repeats])
            name = f"{repeats}_{word}" + f"_{number + 1}" * (len(tables) > 1)
            folders[table.is_regularisation][name] = {"n_repeats": repeats, "img_count": len(rows)}
            counts[table.is_regularisation] += repeats * len(rows)
            if not table.is_regularisation:  # Programs offer these tags as the LoRA's own words.
                frequencies[name] = _tag_frequency(order, rows[:MAX_COUNTED], table.caption_separator)
    sides = np.stack([manifest.column(side)[trained] for side in ("width", "height")], axis=1)
    sizes, places = np.unique(sides, axis=0, return_inverse=True)
    buckets = zip(sizes.tolist(), np.bincount(places.ravel(), order.repeats[trained]).tolist(), strict=True)
    return {
        "ss_num_train_images": counts[False],
        "ss_num_reg_images": counts[True],
        "ss_num_validation_images": len(_one_of_each_image(order, order.held_out)),
        "ss_dataset_dirs": json.dumps(folders[False]),
        "ss_reg_dataset_dirs": json.dumps(folders[True]),
        "ss_bucket_info": json.dumps(
            {"buckets": {n: {"resolution": size, "count": int(count)} for n, (size, count) in enumerate(buckets)}}
        ),
        "ss_tag_frequency": json.dumps(frequencies),
    }


def _one_of_each_image(order: SampleOrder, rows: Indices) -> Indices:
    """An image has a row for each resolution."""
    images = order.manifest.table["picture"].take(rows).combine_chunks().dictionary_encode().indices.to_numpy()
    return rows[np.unique(images, return_index=True)[1]]


def _tag_frequency(order: SampleOrder, rows: Indices, separator: str) -> dict[str, int]:
    """Of each image's first caption, since its others are mostly the same tags in another order."""
    captions = order.manifest.table["captions"].take(rows)
    texts = pyarrow.compute.list_element(captions, 0).combine_chunks().field("text").to_pylist()
    tags = Counter(tag.strip() for text in texts for tag in text.split(separator))
    shown: Counter[str] = Counter()
    for tag, count in sorted(tags.items(), key=lambda item: (-item[1], item[0]))[:MAX_TAGS]:
        shown[shareable(tag[:MAX_TAG_LENGTH].lower())] += count
    return {tag: count for tag, count in shown.items() if tag}
