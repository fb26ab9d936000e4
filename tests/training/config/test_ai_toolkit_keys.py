"""Each key of an ai-toolkit job is honoured, listed or refused."""

import pytest
import yaml
from support import FIXTURES
from support.imported_configs import ABSENT, JOB, UNET, holds, job, reader

from latentsmith import LatentsmithError
from latentsmith.training.config.recipes import left_to_recipe


@pytest.fixture
def read(photos, tmp_path, capsys, monkeypatch):
    return reader(tmp_path, capsys, monkeypatch)


RESTARTS = {"train.lr_scheduler": "cosine_with_restarts"}
# Changes to the job, the settings that they give, and all the keys that are listed.
CASES = [
    ({"network.linear_alpha": 1}, {"alpha": None}, ["network.linear_alpha"]),
    ({"network.linear_alpha": ABSENT}, {"alpha": None}, []),
    (UNET | {"network.linear_alpha": 2}, {"alpha": 2, "timesteps": None}, []),
    (UNET | {"network.linear_alpha": 0, "network.conv": 8}, {"alpha": 8, "convolutions": True}, []),
    (UNET | {"network.conv": 4, "network.conv_alpha": 1}, {"rank": 8, "conv_rank": 4, "conv_alpha": 1}, []),
    (UNET | {"network.conv": 4}, {"conv_rank": 4, "conv_alpha": None}, []),
    ({"network.type": "dora"}, {"adapter": "dora", "rank": 8}, []),
    ({"network.type": "lokr", "network.lokr_factor": 4}, {"adapter": "lokr", "lokr_factor": 4, "rank": 4096}, []),
    (UNET | {"network.type": "lokr"}, {"lokr_factor": None, "convolutions": True, "conv_rank": None}, []),
    ({"network.type": "lokr", "network.lokr_full_rank": False}, {"adapter": "lokr", "rank": 8}, []),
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
    ({"train.optimizer": "adafactor"}, {"optimizer": "adafactor", "lr": 2e-4, "optimizer_args": None}, []),
    ({"train.optimizer": "automagic"}, {"lr": None}, ["train.optimizer", "train.lr"]),
    (
        {"train.optimizer_params": {"weight_decay": "1e-4", "betas": [0.9, 0.99]}},
        {"weight_decay": 1e-4, "optimizer_args": ["betas=0.9,0.99"]},
        [],
    ),
    ({"train.lr_scheduler": "constant_with_warmup"}, {"lr_schedule": "constant", "warmup": 1000}, []),
    ({"train.lr_scheduler": "cosine"}, {"lr_schedule": "cosine", "warmup": 0}, []),
    ({"train.lr_scheduler": "linear"}, {"lr_schedule": "linear"}, ["train.lr_scheduler"]),
    ({"train.lr_scheduler": "linear", "train.lr_scheduler_params": {"start_factor": 1, "end_factor": 0}}, {}, []),
    (RESTARTS, {"lr_schedule": "cosine-restarts", "lr_cycles": 1}, []),
    (RESTARTS | {"train.lr_scheduler_params.T_0": 50}, {"lr_cycles": 4}, []),
    (RESTARTS | {"train.lr_scheduler_params.T_0": 60}, {"lr_cycles": 3}, ["train.lr_scheduler_params.T_0"]),
    ({"train.lr_scheduler": "step"}, {"lr_schedule": "constant"}, ["train.lr_scheduler"]),
    ({"train.cfg_scale": 3.5, "train.min_snr_gamma": 5}, {"guidance": 3.5, "min_snr": 5}, []),
    ({"train.max_grad_norm": 0.5, "training_seed": 2**60 + 1}, {"max_grad_norm": 0.5, "seed": 2**60 + 1}, []),
    ({"train.ema_config.use_ema": False}, {"ema": 0}, []),
    ({"train.disable_sampling": True}, {"preview_every": 0, "previews": []}, []),
    ({"train.train_text_encoder": True}, {"text_encoder_lr": None}, ["train.train_text_encoder"]),
    (UNET | {"train.train_text_encoder": True}, {"text_encoder_lr": 2e-4}, []),
    (UNET | {"train.train_text_encoder": True, "train.text_encoder_lr": "5e-5"}, {"text_encoder_lr": 5e-5}, []),
    (UNET | {"train.text_encoder_lr": 5e-5}, {"text_encoder_lr": None}, []),
    ({"train.noise_offset": 0.0, "train.loss_type": "MSE", "train.diff_output_preservation_class": "a"}, {}, []),
    ({"train.noise_offset": 0.1, "train.loss_type": "mae"}, {"noise_offset": 0.1}, ["train.loss_type"]),
    (
        {"train.diff_output_preservation": True, "train.diff_output_preservation_class": "a"},
        {"preserve": True, "preserve_class": "a", "preserve_weight": 1, "preserve_prompt": None},
        [],
    ),
    (
        {"train.blank_prompt_preservation": True, "train.blank_prompt_preservation_multiplier": 0.5},
        {"preserve": True, "preserve_class": None, "preserve_weight": 0.5, "preserve_prompt": [""]},
        [],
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
    ({"model.assistant_lora_path": "owner/adapter"}, {"training_adapter": "owner/adapter"}, []),
    ({"model.lora_path": "owner/lora"}, {}, ["model.lora_path"]),
    ({"save.max_step_saves_to_keep": 0, "save.push_to_hub": True}, {"keep_loras": None}, ["save.push_to_hub"]),
    ({"datasets.0.flip_x": True, "datasets.0.num_repeats": 3}, {"flip": True, "repeats": 3}, []),
    ({"datasets.0.buckets": False, "datasets.0.default_caption": "a"}, {"square": True, "default_caption": "a"}, []),
    (
        {"datasets.0.shuffle_tokens": True, "datasets.0.keep_tokens": 1},
        {"shuffle_tags": 4, "keep_tags": 1},
        ["datasets[0].shuffle_tokens"],
    ),
    ({"datasets.0.caption_ext": "cap"}, {"caption_extension": ".cap", "default_caption": None}, []),
    ({"datasets.0.caption_ext": ABSENT}, {"caption_extension": ".txt", "default_caption": ""}, []),
    ({"datasets.0.flip_y": True, "datasets.0.batch_size": 1}, {}, ["datasets[0].flip_y", "datasets[0].batch_size"]),
    ({"sample.width": 72, "sample.sampler": "ddpm"}, {}, ["sample.width", "sample.sampler"]),
    (UNET | {"sample.width": 72}, {}, []),
]


@pytest.mark.parametrize(("changes", "expected", "keys"), CASES, ids=[",".join(case[0]) for case in CASES])
def test_keys_are_honoured_or_listed(read, changes, expected, keys):
    found = read(changes)
    holds(found.settings, **expected)
    assert sorted(found.listed) == sorted(keys)


def test_a_job_leaves_nothing_to_the_models_recipe(read):
    assert left_to_recipe(read({"train": {}, "network": {"type": "lora"}, "save": {}}).settings) == []


def test_a_run_of_the_first_release_goes_on_without_what_that_ignored(read):
    changes = {"train.noise_offset": 0.1, "train.optimizer": "adafactor", "train.diff_output_preservation": True}
    found = read(changes, out=FIXTURES / "jobs/format-1/run")
    holds(found.settings, noise_offset=0, optimizer="adamw", preserve=False)
    assert "It goes on as it began, without the file's" in found.err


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
        ({"network.type": "lorm"}, r"network\.type is 'lorm'"),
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
        ({"datasets.0.is_reg": True}, "Regularisation images are not enough"),
        ({"sample.prompts": [{"a sign": "open"}]}, r"prompts\[0\]\.prompt is missing.*quotes"),
        ({"sample.prompts": ["a"] * 201}, "limit is 200"),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
def test_jobs_that_mean_something_else_are_refused(read, text, words):
    with pytest.raises(LatentsmithError, match=words):
        read(text)
