"""ai-toolkit's jobs, and kohya's and musubi-tuner's dataset files."""

import copy
import json
import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file
from support.datasets import write_files, write_photos
from support.runs import metric

from latentsmith import LatentsmithError
from latentsmith.training.config_files import gather_settings
from latentsmith.training.foreign import ai_toolkit, ai_toolkit_train, devices

PROCESS = "config.process[0]."
JOB = """
job: extension
config:
  name: fox_v1
  process:
    - type: sd_trainer
      training_folder: output
      trigger_word: ohwx
      network: {type: lora, linear: 8, linear_alpha: 8}
      save: {dtype: bf16, save_every: 50, max_step_saves_to_keep: 4, push_to_hub: false}
      datasets:
        - folder_path: photos
          caption_ext: txt
          caption_dropout_rate: 0.05
          shuffle_tokens: false
          cache_latents_to_disk: true
          resolution: [64, 96]
      train:
        batch_size: 2
        steps: 200
        train_unet: true
        train_text_encoder: false
        gradient_checkpointing: true
        noise_scheduler: flowmatch
        optimizer: adamw
        lr: 2e-4
        ema_config: {use_ema: true, ema_decay: 0.99}
        dtype: bf16
      model: {name_or_path: klein-4b, arch: flux2_klein_4b, quantize: true}
      sample:
        sampler: flowmatch
        sample_every: 100
        width: 64
        height: 96
        prompts: ["[trigger] on a hill", "a sign that says [name]"]
        neg: ""
        seed: 42
        walk_seed: true
        guidance_scale: 4
        sample_steps: 2
"""
UNET = {"model.arch": "sdxl", "train.noise_scheduler": "ddpm"}
ABSENT = object()


def job(changes):
    """The job above, with values replaced at dotted paths within its process."""
    document = yaml.safe_load(JOB)
    for path, value in changes.items():
        *parents, key = path.split(".")
        table = document["config"]["process"][0]
        for parent in parents:
            table = table[int(parent)] if parent.isdecimal() else table.setdefault(parent, {})
        if value is ABSENT:
            del table[key]
        else:
            table[key] = copy.deepcopy(value)
    return yaml.safe_dump(document, sort_keys=False)


def listed(err):
    return {path.removeprefix(PROCESS): why for path, why in re.findall(r"^  (\S.*?): (.*)$", err, re.MULTILINE)}


@pytest.fixture
def read(photos, tmp_path, capsys, monkeypatch):
    """Gather a file's settings from the folder that holds `photos`, with the keys that were listed."""
    monkeypatch.chdir(tmp_path)

    def gather(text, name="job.yaml", /, **flags):
        write_files(tmp_path, {name: job(text) if isinstance(text, dict) else text})
        settings = gather_settings(flags, tmp_path / name)
        out, err = capsys.readouterr()
        assert not out
        return SimpleNamespace(settings=settings, datasets=settings.all_datasets(), listed=listed(err), err=err)

    return gather


def holds(settings, **expected):
    assert {key: getattr(settings, key) for key in expected} == expected


@pytest.mark.parametrize("name", ["job.yaml", "job.json", "job"])
def test_a_job_becomes_our_settings(read, tmp_path, name):
    found = read(json.dumps(yaml.safe_load(JOB)) if name.endswith("json") else JOB, name)
    assert not found.listed and "Every key is honoured" in found.err
    holds(found.settings, model="klein-4b", out=str(tmp_path / "output/fox_v1"), rank=8, alpha=None, full=False)
    holds(found.settings, steps=200, batch_size=2, lr=2e-4, ema=0.99, dtype="bfloat16", timesteps="logit-normal")
    holds(found.settings, quantize="fp8", quantize_text="fp8", offload=None, gradient_checkpointing=True)
    holds(found.settings, save_dtype="bfloat16", save_every=50, keep_loras=4, preview_every=100)
    [dataset] = found.datasets
    holds(dataset, source=str(tmp_path / "photos"), trigger="ohwx", resolution=[64, 96], caption_dropout=0.05)
    shared = {"size": "64x96", "steps": 2, "guidance": 4}
    assert [preview.model_dump(exclude_none=True) for preview in found.settings.previews] == [
        shared | {"prompt": "[trigger] on a hill", "seed": 42},
        shared | {"prompt": "a sign that says fox_v1", "seed": 43},
    ]


def test_absent_keys_mean_what_they_mean_there(read):
    text = "job: extension\nconfig: {name: a, process: [{%s model: {name_or_path: sd15}}]}"
    found = read(text % "network: {},", source="photos")
    holds(found.settings, rank=4, alpha=1, lr=1e-6, dtype="float32", save_dtype="float16", ema=0, quantize="none")
    holds(found.settings, steps=1000, save_every=1000, keep_loras=5, preview_every=0, timesteps=None, full=False)
    holds(found.datasets[0], resolution=[512], repeats=1, square=False, default_caption="")
    whole = read(text % "", source="photos")
    holds(whole.settings, full=True, ema=0, lr=1e-6)
    assert "whole denoiser is trained" in whole.err and list(whole.listed) == ["save.save_format (absent)"]


# Changes to the job, the settings that they give, and all the keys that are listed.
CASES = [
    ({"network.linear_alpha": 1}, {"alpha": None}, ["network.linear_alpha"]),
    ({"network.linear_alpha": ABSENT}, {"alpha": None}, []),
    (UNET | {"network.linear_alpha": 2}, {"alpha": 2, "timesteps": None}, []),
    (UNET | {"network.linear_alpha": 0, "network.conv": 8}, {"alpha": 8, "convolutions": True}, []),
    (UNET | {"network.conv": 4, "network.conv_alpha": 1}, {"rank": 8}, ["network.conv", "network.conv_alpha"]),
    (UNET | {"train.timestep_type": "sigmoid"}, {"timesteps": None}, ["train.timestep_type"]),
    ({"network.conv": 16}, {"convolutions": False}, ["network.conv"]),
    ({"network.rank": 2, "network.linear_alpha": 2}, {"rank": 2}, ["network.linear"]),
    (
        {"network.network_kwargs": {"only_if_contains": ["transformer.single_blocks.1."], "ignore_if_contains": "ff"}},
        {"only_layers": ["single_blocks.1."], "skip_layers": ["ff"]},
        [],
    ),
    ({"network": ABSENT}, {"full": True, "lr": 2e-4}, []),
    ({"model.arch": ABSENT, "model.is_flux": True, "sample.neg": "blur"}, {"alpha": None}, ["sample.neg"]),
    ({"model.arch": "FLUX2:tag", "train.bypass_guidance_embedding": True}, {}, ["train.bypass_guidance_embedding"]),
    ({"train.noise_scheduler": ABSENT}, {"timesteps": "logit-normal"}, ["train.noise_scheduler (absent)"]),
    ({"train.timestep_type": "linear"}, {"timesteps": "uniform"}, []),
    ({"train.timestep_type": "shift"}, {"timesteps": "shifted-uniform"}, []),
    ({"train.timestep_type": "weighted"}, {"timesteps": "uniform"}, ["train.timestep_type"]),
    ({"train.linear_timesteps": True}, {"timesteps": "uniform"}, ["train.linear_timesteps"]),
    ({"train.gradient_accumulation": 4}, {"accumulate": 4, "steps": 200, "save_every": 50}, []),
    (
        {"train.gradient_accumulation_steps": 4},
        {"accumulate": 4, "steps": 50, "save_every": 13, "preview_every": 25},
        [],
    ),
    ({"train.gradient_accumulation_steps": -1}, {"accumulate": 1}, ["train.gradient_accumulation_steps"]),
    ({"train.optimizer": "Prodigy"}, {"optimizer": "prodigy", "lr": 1, "weight_decay": 0}, []),
    ({"train.optimizer": "dadaptation", "train.lr": 0.5}, {"optimizer": "prodigy", "lr": 0.5}, ["train.optimizer"]),
    ({"train.optimizer": "adam"}, {"optimizer": "adamw", "weight_decay": 0}, []),
    ({"train.optimizer": "adafactor"}, {"optimizer": "adamw", "lr": 2e-4}, ["train.optimizer"]),
    ({"train.optimizer": "automagic"}, {"lr": None}, ["train.optimizer", "train.lr"]),
    (
        {"train.optimizer_params": {"weight_decay": "1e-4", "betas": [0.9, 0.99]}},
        {"weight_decay": 1e-4},
        ["train.optimizer_params.betas"],
    ),
    ({"train.lr_scheduler": "constant_with_warmup"}, {"lr_schedule": "constant", "warmup": 1000}, []),
    ({"train.lr_scheduler": "cosine"}, {"lr_schedule": "cosine", "warmup": 0}, []),
    ({"train.lr_scheduler": "linear"}, {"lr_schedule": "linear"}, ["train.lr_scheduler"]),
    ({"train.lr_scheduler": "linear", "train.lr_scheduler_params": {"start_factor": 1, "end_factor": 0}}, {}, []),
    ({"train.lr_scheduler": "step"}, {"lr_schedule": "constant"}, ["train.lr_scheduler"]),
    ({"train.cfg_scale": 3.5, "train.min_snr_gamma": 5}, {"guidance": 3.5, "min_snr": 5}, []),
    ({"train.max_grad_norm": 0.5, "training_seed": 2**60 + 1}, {"max_grad_norm": 0.5, "seed": 2**60 + 1}, []),
    ({"train.ema_config.use_ema": False}, {"ema": 0}, []),
    ({"train.disable_sampling": True}, {"preview_every": 0, "previews": []}, []),
    ({"train.train_text_encoder": True}, {}, ["train.train_text_encoder"]),
    ({"train.noise_offset": 0.0, "train.loss_type": "MSE", "train.diff_output_preservation_class": "a"}, {}, []),
    ({"train.noise_offset": 0.1, "train.loss_type": "mae"}, {}, ["train.noise_offset", "train.loss_type"]),
    (
        {"train.diff_output_preservation": True, "train.diff_output_preservation_class": "a"},
        {},
        ["train.diff_output_preservation", "train.diff_output_preservation_class"],
    ),
    ({"model.quantize": False}, {"quantize": "none", "quantize_text": "none"}, []),
    ({"model.qtype": "qint8", "model.quantize_te": False}, {"quantize": "int8", "quantize_text": "none"}, []),
    ({"model.qtype": "uint3|owner/adapter"}, {"quantize": "nf4", "quantize_text": "fp8"}, ["model.qtype"]),
    (
        {"model.layer_offloading": True, "model.layer_offloading_transformer_percent": 0.25},
        {"offload": 0.25, "offload_text": 1},
        [],
    ),
    ({"model.layer_offloading": False}, {"offload": 0, "offload_text": 0}, []),
    ({"model.model_kwargs.match_target_res": True}, {"match_target_size": True}, []),
    ({"model.assistant_lora_path": "owner/adapter"}, {}, ["model.assistant_lora_path"]),
    ({"save.max_step_saves_to_keep": 0, "save.push_to_hub": True}, {"keep_loras": None}, ["save.push_to_hub"]),
    ({"datasets.0.flip_x": True, "datasets.0.num_repeats": 3}, {"flip": True, "repeats": 3}, []),
    ({"datasets.0.buckets": False, "datasets.0.default_caption": "a"}, {"square": True, "default_caption": "a"}, []),
    (
        {"datasets.0.shuffle_tokens": True, "datasets.0.keep_tokens": 1},
        {"shuffle_tags": 4, "keep_tags": 1},
        ["datasets[0].shuffle_tokens"],
    ),
    ({"datasets.0.caption_ext": "cap"}, {}, ["datasets[0].caption_ext"]),
    ({"datasets.0.caption_ext": "caption"}, {}, ["datasets[0].caption_ext"]),
    ({"datasets.0.flip_y": True, "datasets.0.batch_size": 1}, {}, ["datasets[0].flip_y", "datasets[0].batch_size"]),
    ({"sample.width": 72, "sample.sampler": "ddpm"}, {}, ["sample.width", "sample.sampler"]),
    (UNET | {"sample.width": 72}, {}, []),
]


@pytest.mark.parametrize(("changes", "expected", "keys"), CASES, ids=[",".join(case[0]) for case in CASES])
def test_keys_are_honoured_or_listed(read, changes, expected, keys):
    found = read(changes)
    holds(found.settings, **expected)
    assert sorted(found.listed) == sorted(keys)


def test_a_strange_key_is_listed_in_every_table(read):
    extras = {"logging": {}, "sample.samples": [{"prompt": "a"}], "sample.prompts": ABSENT, "model.model_kwargs": {}}
    extras |= {"network.network_kwargs": {}, "train.optimizer_params": {}, "train.lr_scheduler_params": {}}
    document, paths = yaml.safe_load(job(extras)), []

    def plant(value, path):
        if isinstance(value, list):
            for index, each in enumerate(value):
                plant(each, f"{path}[{index}]")
        elif isinstance(value, dict):
            for key, each in value.items():
                plant(each, f"{path}.{key}")
            value["Strange"] = {"inner": False}
            paths.append(f"{path}.Strange.inner"[1:])

    plant(document, "")
    lines = read(yaml.safe_dump(document)).err.splitlines()[1:]
    assert len(paths) == 16 and sorted(line.split(":")[0].strip() for line in lines) == sorted(paths)
    assert "Did you mean 'steps'" in read({"train.setps": 3}).listed["train.setps"]


def test_a_repeated_key_is_listed(read):
    found = read(JOB.replace("steps: 200", "steps: 100\n        Steps: 300\n        batch_size: 2"))
    assert found.settings.steps == 300 and list(found.listed) == ["train.Steps"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ({"model.arch": "wan21"}, r"model\.arch asks for 'wan21'.* flux2_klein_4b"),
        ({"model.arch": ABSENT, "model.is_v3": True}, r"model\.is_v3 asks for 'sd3'"),
        ({"network.type": "lokr"}, r"network\.type is 'lokr'"),
        ({"type": "concept_slider"}, "type is 'concept_slider'"),
        ({"embedding": {"tokens": 4}}, "embedding asks for something other"),
        ({"train.train_unet": False}, "train_unet is false"),
        ({"datasets.0.num_frames": 81}, "videos"),
        (JOB.replace("job: extension", "job: generate"), "Only training jobs"),
        (JOB + "    - {type: sd_trainer}", "one process, and lists 2"),
        ("job: extension", "one process, and lists 0"),
        (JOB.replace("name: fox_v1", ""), r"config\.name is missing"),
        (JOB.replace("fox_v1", r'"fox\0"'), "name must be a folder's name"),
        ({"datasets.0.resolution": 1e308}, "up to 8192"),
        ({"train.steps": "many"}, r"config\.process\[0\]\.train\.steps must be a whole number from 1 up, not 'many'"),
        ({"train.lr": float("nan")}, r"train\.lr must be a number"),
        ({"train.dtype": "bf17"}, "fp32, bf16 or fp16"),
        ({"train": [1]}, "train must be a table"),
        ({"model.quantize": "maybe"}, "true or false"),
        ({"datasets.0.resolution": [512, "big"]}, "resolution must be a number of pixels"),
        ({"datasets.0.caption_dropout_rate": 5}, "from 0 to 1"),
        ({"datasets.0.folder_path": "nowhere"}, r"datasets\[0\]\.folder_path is 'nowhere', which is not in /"),
        ({"datasets.0.folder_path": "D:\\photos"}, "Windows path"),
        ({"training_folder": "D:\\output"}, "Windows path.*--out"),
        ({"datasets.0.folder_path": "${NOT_SET}"}, "NOT_SET is not set"),
        ({"datasets.0.is_reg": True}, "Regularisation pictures are not enough"),
        ({"sample.prompts": [{"a sign": "open"}]}, r"prompts\[0\]\.prompt is missing.*quotes"),
        ({"sample.prompts": ["a"] * 201}, "limit is 200"),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
def test_jobs_that_mean_something_else_are_refused(read, text, words):
    with pytest.raises(LatentsmithError, match=words):
        read(text)


@pytest.mark.parametrize("word", ["007", "no", "1.10", "2024-01-02", "1e3"])
def test_text_stays_text(read, word):
    found = read(JOB.replace("ohwx", word).replace("fox_v1", word)).settings
    assert found.trigger == word and found.out.endswith(f"output/{word}")


def test_variables_are_substituted(read, tmp_path, monkeypatch):
    for name, value in {"DATA": str(tmp_path), "SIDE": "128", "WORD": 'a "b": c'}.items():
        monkeypatch.setenv(name, value)
    text = JOB.replace(": photos", ": ${DATA}/photos # ${NOT_SET}").replace("[64, 96]", "[${SIDE}, 96]")
    found = read(text.replace("ohwx", "${WORD}"))
    holds(found.datasets[0], source=str(tmp_path / "photos"), resolution=[128, 96], trigger='a "b": c')
    assert read(json.dumps(yaml.safe_load(JOB)).replace("200", "${SIDE}"), "job.json").settings.steps == 128


def test_relative_paths_start_from_the_working_folder_then_the_files(read, tmp_path):
    for folder in ("tool/config/photos", "tool/config/sets/Masks", "tool/before"):
        write_photos(tmp_path / folder, 1)
    found = read({"datasets.0.mask_path": "sets\\masks", "datasets.0.control_path": "before"}, "tool/config/job.yaml")
    holds(found.settings, source=str(tmp_path / "photos"), out=str(tmp_path / "output/fox_v1"))
    assert found.settings.masks.lower() == str(tmp_path / "tool/config/sets/masks").lower()
    assert found.settings.references == [str(tmp_path / "tool/before")]


def test_ai_toolkits_own_files_are_recognised(read, tmp_path):
    weights = ("klein/flux-2-klein-base-4b.safetensors", "klein/ae.safetensors")
    write_files(tmp_path, dict.fromkeys([*weights, "output/fox_v1/fox_v1_000000250.safetensors"], ""))
    found = read({"model.name_or_path": "klein"})
    holds(found.settings, model=str(tmp_path / weights[0]), vae=str(tmp_path / weights[1]))
    assert re.search("not resumed.* --init-lora .*fox_v1_000000250", found.err)


def test_the_models_files_outrank_the_arch(read, tmp_path):
    write_files(tmp_path, {"sd/unet/config.json": "{}"})
    found = read({}, model="sd")
    holds(found.settings, timesteps=None, alpha=8)
    assert sorted(found.listed) == ["model.arch", "train.noise_scheduler"]


SEVERAL = {
    "train.reg_weight": 0.5,
    "datasets": [
        {"folder_path": "photos", "resolution": 64, "flip_x": True, "control_path_1": "b", "control_path_2": "a"},
        {"folder_path": "a", "resolution": 96, "trigger_word": "zwx", "loss_multiplier": 2},
        {"folder_path": "b", "is_reg": True, "default_caption": "a fox", "num_repeats": 2},
    ],
}


def test_several_datasets(read, tmp_path):
    a, b = (str(write_photos(tmp_path / name, 1)) for name in "ab")
    first, second, third = read(SEVERAL).datasets
    holds(first, trigger="ohwx", resolution=[64], flip=True, references=[b, a], weight=1)
    holds(second, source=a, trigger="zwx", resolution=[96], flip=False, references=None, weight=2)
    holds(third, source=b, trigger=None, resolution=[512], is_regularisation=True, weight=0.5, default_caption="a fox")


def test_flags_override_a_job(read, tmp_path):
    b = str(write_photos(tmp_path / "b", 1))
    flags = {"out": "run", "model": "other", "steps": 3, "dtype": "float32", "device": "cpu", "rank": 2}
    stale = {"training_folder": "D:\\output", "model.name_or_path": "/gone", "device": "cuda:7"}
    found = read(SEVERAL | stale, source="new", references=["r"], resolution=32, trigger="sks", **flags)
    holds(found.settings, alpha=None, **flags)
    first, second = found.datasets
    holds(first, source="new", references=["r"], resolution=[32], flip=True, trigger="sks")
    holds(second, source=b, references=None, resolution=[32], trigger=None, repeats=2)
    assert list(found.listed) == ["datasets[1]"]
    assert read({}, optimizer="prodigy").settings.lr == 1
    assert read({"train.optimizer": "prodigy", "train.lr": 1}, optimizer="adamw").settings.lr is None
    holds(read({}, preview_prompt="a hen").settings, previews=[], preview_prompt=["a hen"], preview_every=100)


def test_each_preview_has_its_own_options(read, tmp_path):
    samples = [
        {"prompt": "wait -- a fox --w 128 --n blur, haze --d 7 --m 0.5", "width": 32, "sample_steps": 9},
        {"prompt": "", "ctrl_img_1": "photos/0.png", "ctrl_img_2": "photos/1.png", "guidance_scale": 2},
    ]
    found = read({"sample.samples": samples, "sample.prompts": ABSENT})
    first, second = found.settings.previews
    holds(first, prompt="wait -- a fox", size="128x96", negative="blur, haze", seed=7, steps=9, references=None)
    holds(second, prompt="", seed=43, guidance=2, references=[str(tmp_path / f"photos/{n}.png") for n in (0, 1)])
    assert list(found.listed) == ["sample.samples[0].prompt.network_multiplier"]


@pytest.mark.parametrize(
    ("name", "gpus", "processes", "device", "is_listed"),
    [
        ("cuda:0", 0, 1, None, True),
        ("cuda:0", 1, 1, None, False),
        ("cuda:1", 1, 1, None, True),
        ("cuda:1", 2, 1, "cuda:1", False),
        ("cuda:1", 2, 2, None, True),
        ("cuda", 2, 2, None, False),
        ("CPU", 1, 1, "cpu", False),
    ],
)
def test_a_jobs_device_is_used_where_it_can_be(read, monkeypatch, name, gpus, processes, device, is_listed):
    monkeypatch.setattr(devices, "count_gpus", lambda: gpus)
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    found = read({"device": name})
    assert (found.settings.device, "device" in found.listed) == (device, is_listed)


@pytest.mark.cuda
def test_gpus_are_counted_as_torch_counts_them():
    import torch

    assert devices.count_gpus() == torch.cuda.device_count()


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_missing_extra_is_listed(read, monkeypatch, is_installed):
    for module in (ai_toolkit, ai_toolkit_train):
        monkeypatch.setattr(module, "find_spec", lambda name: is_installed)
    found = read({"train.optimizer": "adamw8bit", "logging.use_wandb": True})
    expected = ("adamw8bit", ["wandb"], 0) if is_installed else ("adamw", None, 2)
    assert (found.settings.optimizer, found.settings.log_with, found.err.count("pip install")) == expected


def test_only_the_first_process_prints_the_list(read, monkeypatch):
    for rank, count in (("0", 1), ("1", 0)):
        monkeypatch.setenv("RANK", rank)
        assert read({"train.noise_offset": 0.1}).err.count("noise_offset") == count


RUN = {"model": "sd15", "out": "run"}
KOHYA = """
[general]
caption_extension = ".txt"
keep_tokens = 1
color_aug = false
flip_aug = true

[[datasets]]
resolution = [64, 64]
batch_size = 2
num_repeats = 5
min_bucket_reso = 32

  [[datasets.subsets]]
  image_dir = "photos"
  caption_prefix = "best,"
  caption_dropout_rate = 0.1
  keep_tokens = 2

  [[datasets.subsets]]
  image_dir = "10_class"
  is_reg = true
  class_tokens = "a fox"
  num_repeats = 1
  flip_aug = false
  random_crop = true

[[datasets]]
resolution = [128, 72]
batch_size = 4
enable_bucket = true

  [[datasets.subsets]]
  image_dir = "10_class"
  conditioning_data_dir = "photos"
  shufle_caption = true
"""


def test_kohyas_innermost_value_wins(read, tmp_path):
    write_photos(tmp_path / "10_class", 2)
    found = read(KOHYA, "data.toml", **RUN)
    first, second, third = found.datasets
    holds(first, source=str(tmp_path / "photos"), resolution=[64], square=True, repeats=5, keep_tags=2, flip=True)
    holds(first, caption_prefix="best,", caption_dropout=0.1, is_regularisation=False)
    holds(second, repeats=1, keep_tags=1, flip=False, is_regularisation=True, default_caption="a fox")
    holds(third, resolution=[96], square=False, repeats=1, masks=str(tmp_path / "photos"), caption_prefix="")
    assert found.settings.batch_size == 2 and "taken as masks" in found.err
    assert sorted(found.listed) == [
        *("datasets[0].min_bucket_reso", "datasets[0].subsets[1].random_crop", "datasets[1].batch_size"),
        *("datasets[1].resolution", "datasets[1].subsets[0].shufle_caption"),
    ]
    replaced = read(KOHYA, "data.toml", source="new", resolution=32, batch_size=1, **RUN)
    assert [(each.source[-3:], each.resolution, each.repeats) for each in replaced.datasets] == [
        ("new", [32], 5),
        ("ass", [32], 1),
    ]
    assert replaced.settings.batch_size == 1 and "SOURCE" in replaced.listed["datasets[1].subsets[0]"]


def test_differences_in_reading_a_folder_are_listed_where_they_matter(read, tmp_path):
    text = "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'set'"
    write_files(tmp_path, {"set/a.png": "", "set/a.caption": "one line\n", "set/.hidden/b.png": ""})
    assert not read(text, "data.toml", **RUN).listed
    write_files(tmp_path, {"set/a.txt": "two\nlines", "set/inner/b.png": ""})
    assert sorted(key.removeprefix("datasets[0].subsets[0].") for key in read(text, "data.toml", **RUN).listed) == [
        *("caption_extension (absent)", "enable_wildcard (absent)", "image_dir")
    ]
    assert read(text + "\nenable_wildcard = true", "data.toml", **RUN).settings.caption_variants


def test_a_folder_with_no_captions_is_not_given_empty_ones(read, tmp_path):
    write_files(tmp_path, {"bare/a.png": ""})
    assert read({"datasets.0.folder_path": "bare"}).settings.default_caption is None


def test_musubi_tuners_datasets(read, tmp_path):
    text = """
        [general]
        enable_bucket = true
        caption_extension = ".txt"
        [[datasets]]
        image_directory = "photos"
        control_directory = "photos"
        cache_directory = "cache"
        resolution = 64
        num_repeats = 2
        [[datasets]]
        image_jsonl_file = "list.jsonl"
        no_resize_control = true
        control_resolution = [1024, 1024]
    """
    write_files(tmp_path, {"list.jsonl": ""})
    found = read(text, "data.toml", **RUN)
    first, second = found.datasets
    holds(first, references=[str(tmp_path / "photos")], match_target_size=True, resolution=[64], repeats=2)
    holds(second, source=str(tmp_path / "list.jsonl"), match_target_size=False, resolution=[720], square=False)
    assert sorted(found.listed) == ["datasets[0].cache_directory", "datasets[1].resolution (absent)"]
    write_files(tmp_path, {"numbered/0_0.png": ""})
    numbered = text.replace('control_directory = "photos"', 'control_directory = "numbered"')
    assert "datasets[0].control_directory" in read(numbered, "data.toml", **RUN).listed


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[[datasets]]\nvideo_directory = 'photos'", r"datasets\[0\]\.video_directory names videos"),
        ("[general]\n[[datasets]]\nresolution = 64", r"datasets\[0\]\.subsets is missing"),
        ("[[datasets]]\n[[datasets.subsets]]\nmetadata_file = 'a.json'", "image_dir is missing"),
        ("[[datasets]]\nresolution = [1, 2, 3]\nimage_dir = 'photos'", r"\[width, height\]"),
        ("[general]\nnum_repeats = 0\n[[datasets]]\nimage_dir = 'photos'", r"general\.num_repeats must be"),
        ("[general]\nresolution = 64", "needs SOURCE"),
    ],
)
def test_bad_dataset_files_are_refused(read, text, words):
    with pytest.raises(LatentsmithError, match=words):
        read(text, "data.toml", **RUN)


def test_the_manuals_job_lists_what_the_manual_says(read, tmp_path):
    page = (Path(__file__).parents[1] / "docs/migrating.md").read_text(encoding="utf-8")
    text, shown = (re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("yaml", "text"))
    assert read(text).err.replace(f"{tmp_path}/", "") == shown


def test_an_edit_job_trains_and_resumes(photos, models, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "before")
    changes = {
        "device": "cuda:0",
        "model.name_or_path": str(models("klein")),
        "network.network_kwargs.only_if_contains": ["transformer.single_blocks.1."],
        "datasets.0.control_path": "before",
        "train.steps": 2,
        "train.noise_offset": 0.1,
        "sample.prompts": ["[trigger] --ctrl_img before/0.png"],
    }
    write_files(tmp_path, {"job.yaml": job(changes)})
    done, run = cli("train", "--config", "job.yaml", "--json"), tmp_path / "output/fox_v1"
    assert done.code == 0, done.err
    assert set(listed(done.err)) - {"device"} == {"train.noise_offset"}
    assert (done.json["out"], list(metric(run, "loss"))) == (str(run), [1, 2])
    assert "8 samples at 64 and 96 px" in done.err
    lora = load_file(run / "lora.safetensors")
    assert lora and all("blocks.1." in key and "single" in key for key in lora)
    assert all(each.dtype == torch.bfloat16 and 8 in each.shape and each.any() for each in lora.values())
    with Image.open(run / "previews/step-000002-0.png") as preview:
        assert preview.size == (64, 96)
    for steps, config in ((3, "job.yaml"), (4, run / "config.toml")):
        again = cli("train", "--config", config, "--steps", steps, "--json")
        assert (again.json["resumed_from"], again.json["steps"]) == (steps - 1, steps), again.err


def test_a_kohya_file_trains_as_the_same_flags_do(photos, models, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "class", 2)
    for caption in (tmp_path / "class").glob("*.txt"):
        caption.unlink()
    text = """
        general = { caption_extension = ".txt", flip_aug = true }
        [[datasets]]
        resolution = 64
        batch_size = 2
        subsets = [
            { image_dir = "photos", num_repeats = 3, caption_prefix = "best," },
            { image_dir = "class", is_reg = true, class_tokens = "a fox" },
        ]
    """
    write_files(tmp_path, {"data.toml": text})
    shared = ("--model", models("sd15"), "--steps", 3, "--preview-every", 0, "--validate-every", 0, "--device", "cpu")
    flags = ("--resolution", 64, "--square", "--flip", "--batch-size", 2, "--repeats", 3, "--caption-prefix", "best,")
    others = ("--regularisation", "class", "--regularisation-caption", "a fox")
    assert cli("train", "--config", "data.toml", "--out", "file", *shared).code == 0
    assert cli("train", "photos", "--out", "flags", *flags, *others, *shared).code == 0
    assert len(tomllib.loads((tmp_path / "file/config.toml").read_text())["datasets"]) == 2
    assert metric(tmp_path / "file", "loss") == metric(tmp_path / "flags", "loss") != {}
