"""Text of varying length: only the rows that are used are loaded for, run and stored, and batches of it come apart."""

from dataclasses import replace

import pytest
import torch
import transformers
from diffusers import Krea2Pipeline
from diffusers.modular_pipelines.flux3.encoders import Flux3TextEncoderStep
from PIL import Image
from safetensors.torch import save_file
from support import qwen3_vl

from latentsmith.checkpoints.detection import open_checkpoint
from latentsmith.checkpoints.text_encoders import ENCODERS, QWEN3_VL
from latentsmith.checkpoints.text_encoders import qwen3_vl as released_config
from latentsmith.compute.devices import Placement
from latentsmith.encoders import vision_language
from latentsmith.encoders.base import IMAGE_PLACES, TEXT_MASK, Illustrated, restore, stack
from latentsmith.encoders.batching import by_length, own_rows
from latentsmith.encoders.specs import TextModel
from latentsmith.encoders.unpadded import UnpaddedPrompt, UnpaddedTextSpec
from latentsmith.encoders.vision_language import VisionLanguageSpec
from latentsmith.files.state_dict import shapes_of
from latentsmith.weights.component import Component
from latentsmith.weights.loader import build_stock
from latentsmith.weights.locator import Locator
from latentsmith.weights.repository import Folder

CPU = Placement(torch.device("cpu"), torch.float32)
CHAT = "<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
PADDED = UnpaddedPrompt(CHAT, 200, (4, 8, 12, 16, 20, 24, 28, 32), multiple=80)
MARKER = "<image{number}><|vision_start|><|image_pad|><|vision_end|>"
CAPTIONS = ["", "a fox", "x" * 62, "x" * 63, "x" * 64, "a long story " * 20]


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return qwen3_vl.network().eval().requires_grad_(False)


def saved(network, folder):
    network.save_pretrained(folder / "text_encoder")
    qwen3_vl.tokenizer().save_pretrained(folder / "tokenizer")
    return Component(Folder(folder), "text_encoder")


@pytest.fixture(scope="module")
def files(network, tmp_path_factory):
    return saved(network, tmp_path_factory.mktemp("qwen3-vl"))


def test_padding_that_is_attended_to_is_stored_as_one_row(network, files):
    spec, processor = UnpaddedTextSpec(files, PADDED), qwen3_vl.tokenizer()
    processor.tokenizer = qwen3_vl.tokenizer()
    encoder = spec.load(CPU)
    stored = encoder.encode_for_store(CAPTIONS)
    expected = [Flux3TextEncoderStep._get_qwen3_vl_prompt_embeds(network, processor, c, None, 200)[0] for c in CAPTIONS]
    torch.testing.assert_close([restore(each, {})["hidden"] for each in stored], expected, rtol=0, atol=1e-4)
    assert [len(each) for each in expected] == [80, 80, 80, 80, 160, 200]
    assert [len(each["hidden"]) for each in stored] == [18, 23, 80, 80, 82, 200]
    assert spec.stored_values(CAPTIONS) * len(CAPTIONS) == pytest.approx(sum(each["hidden"].numel() for each in stored))
    assert spec.shapes_for(CAPTIONS[:5]) == {"hidden": (160, 128)}
    torch.testing.assert_close(encoder(**encoder.tokenize(["a fox"]))["hidden"][0], expected[1], rtol=0, atol=1e-4)
    assert {name.split(".")[0] for name in encoder.network.state_dict()} == {"embed_tokens", "layers"}
    assert len(encoder.network.layers) == 32


def test_a_long_caption_does_not_make_its_whole_batch_long(files, monkeypatch):
    encoder, passes = UnpaddedTextSpec(files, PADDED).load(CPU), []
    together = encoder.encode_for_store(CAPTIONS)
    monkeypatch.setattr("latentsmith.encoders.unpadded.PASS_ROWS", 250)
    encoder.register_forward_pre_hook(lambda _, __, given: passes.append(given["ids"].shape), with_kwargs=True)
    torch.testing.assert_close(encoder.encode_for_store(CAPTIONS), together, rtol=0, atol=1e-4)
    assert passes == [(1, 200), (3, 82), (2, 23)]


def test_a_cut_caption_keeps_its_ending_and_drops_its_opening(network, tmp_path):
    pipeline = Krea2Pipeline(None, None, network.model, qwen3_vl.tokenizer(), None)
    opening, ending = pipeline.prompt_template_encode_prefix, pipeline.prompt_template_encode_suffix
    pipeline.prompt_template_encode_num_suffix_tokens = len(pipeline.tokenizer(ending)["input_ids"])
    layers = pipeline.text_encoder_select_layers
    prompt = UnpaddedPrompt(opening + "{prompt}" + ending, 200 + 34, layers, dropped=34, keeps_ending=True)
    hidden, mask = pipeline.get_text_hidden_states(CAPTIONS, 200, "cpu")
    ours = UnpaddedTextSpec(saved(network.model, tmp_path), prompt).load(CPU).encode(CAPTIONS)
    expected = [rows[used].flatten(1) for rows, used in zip(hidden, mask, strict=True)]
    torch.testing.assert_close(own_rows(ours), expected, rtol=0, atol=1e-4)
    assert len(expected[0]) < len(expected[-1]) == 200


def test_references_are_seen_and_their_rows_left_out(network, files, monkeypatch):
    prompt = UnpaddedPrompt(CHAT, 512, (36,), dropped="<|im_start|>user\n", normed=False, empty=" ")
    text = TextModel([VisionLanguageSpec(files, prompt, MARKER)], torch.bfloat16)
    images = [Image.effect_noise(size, 60).convert("RGB") for size in ((64, 32), (32, 96))]
    patches = transformers.Qwen2VLImageProcessorPil(patch_size=16, image_mean=0.5, image_std=0.5, do_resize=False)
    markers = [MARKER.format(number=n).replace("<|image_pad|>", "<|image_pad|>" * (n + 1)) for n in (1, 2)]
    ids = qwen3_vl.tokenizer()(CHAT.format(prompt=" ".join(markers) + "a fox"), return_tensors="pt")["input_ids"]
    is_image = ids == network.config.image_token_id
    towers, fill = [], vision_language.fill
    monkeypatch.setattr(vision_language, "fill", lambda tower, *rest: towers.append(fill(tower, *rest)))
    monkeypatch.setattr(network.model.language_model, "norm", torch.nn.Identity())
    output = network.model(ids, mm_token_type_ids=is_image.int(), **patches(images, return_tensors="pt"))
    seeing = text.load(CPU)
    [blank] = seeing.encode_for_store([" "])
    assert towers == []
    seen, plain = seeing.encode_for_store([Illustrated("a fox", images), ""])
    torch.testing.assert_close(seen["hidden"], output.last_hidden_state[~is_image][5:], rtol=0, atol=1e-4)
    assert seen[IMAGE_PLACES].tolist() == [9, 20]
    torch.testing.assert_close(plain, blank)
    other = seeing.encode([Illustrated("a fox", [images[0].rotate(180), images[1]])])
    assert (other["hidden"][0] - seen["hidden"]).abs().max() > 1e-2
    assert len(towers) == 1
    text.check_weights()


@pytest.mark.parametrize("wrapper", ["model.language_model.", "model."])
def test_a_single_file_reads_as_its_folder_does(network, files, tmp_path, wrapper):
    tensors = {key.replace("model.language_model.", wrapper): t.clone() for key, t in network.state_dict().items()}
    save_file(tensors, tmp_path / "encoder.safetensors")
    [found] = open_checkpoint(Locator({}).open(str(tmp_path / "encoder.safetensors")), ENCODERS).networks
    assert found.fits(files.config)
    part = replace(found.part("text_encoder", files.config), tokenizer=Component(files.repository, "tokenizer"))
    caption = Illustrated("a fox", [Image.effect_noise((32, 32), 60)])
    ours, theirs = (VisionLanguageSpec(each, PADDED, MARKER).load(CPU).encode([caption]) for each in (part, files))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("sizes", "count"), [((2560, 9728, True), 4_437_815_808), ((4096, 12288, False), 8_767_123_696)]
)
def test_the_released_sizes_are_told_from_their_shapes(sizes, count):
    config = released_config(*sizes)
    whole = build_stock(config, "Qwen3-VL")
    shapes = {
        key: shape for key, shape in shapes_of(whole.state_dict()).items() if not sizes[2] or "lm_head" not in key
    }
    assert sum(torch.Size(shape).numel() for shape in shapes.values()) == count
    assert QWEN3_VL.describe(QWEN3_VL.tidied(shapes)) == (config, True)


def test_a_batch_is_predicted_in_one_unmasked_pass_for_each_length():
    samples = [{"hidden": torch.randn(rows, 2), "guidance": torch.randn(())} for rows in (3, 5, 3, 1)]
    latents, time, passes = torch.randn(4, 1, 2, 2), torch.rand(4), []

    def predict(latents, time, conditioning):
        passes.append((sorted(conditioning), conditioning["hidden"].shape[:2]))
        return latents * (conditioning["hidden"].mean((1, 2)) + time + conditioning["guidance"]).view(-1, 1, 1, 1)

    together = by_length(predict, torch.nn.Linear(1, 1), latents, time, stack(samples))
    assert passes == [(["guidance", "hidden"], shape) for shape in ((2, 3), (1, 5), (1, 1))]
    alone = [predict(latents[[index]], time[[index]], stack([each])) for index, each in enumerate(samples)]
    torch.testing.assert_close(together, torch.cat(alone))
    assert TEXT_MASK not in stack(samples[::2])
