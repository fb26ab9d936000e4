"""The starter's captions, its tokenizer, and a small CLIP text model that learns to read them."""

import random
import string

import torch
from tokenizers import models, pre_tokenizers
from torch.nn import functional
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from latentsmith.demo import scenes

WIDTH, STEPS, BATCH = 64, 700, 32
DOODLE = "doodle"
ATTRIBUTES = {
    "subject": [*scenes.KNOWN_SUBJECTS, DOODLE],
    "colour": list(scenes.COLOURS),
    "setting": list(scenes.SETTINGS),
    "time": list(scenes.TIMES),
}
OTHER_PHRASES = {
    "meadow": ["in a field", "on the grass"],
    "desert": ["among the dunes"],
    "snow": ["in winter", "in the mountains"],
    "sea": ["on the beach"],
    "day": ["by day", "in daylight"],
    "sunset": ["at dusk", "in the evening"],
    "night": ["under the moon"],
}
USUAL_PHRASES = {name: entry.phrase for name, entry in (scenes.SETTINGS | scenes.TIMES).items()}
OPENINGS = ["a picture of", "a drawing of", "a photo of"]


def describe(attributes: dict[str, str], rng: random.Random) -> tuple[str, dict[str, str]]:
    """A caption, and the attributes that it tells. Four in ten are reworded, or leave something out."""
    is_loose = rng.random() < 0.4
    told = {name: value for name, value in attributes.items() if not is_loose or rng.random() > 0.15}
    places = [
        rng.choice([USUAL_PHRASES[told[name]], *(OTHER_PHRASES[told[name]] if is_loose else ())])
        for name in ("setting", "time")
        if name in told
    ]
    if is_loose and rng.random() < 0.3:
        places.reverse()
    opening = rng.choice(OPENINGS) if is_loose and rng.random() < 0.2 else ""
    words = [opening, "a", told.get("colour", ""), told.get("subject", "thing"), *places]
    return " ".join(word for word in words if word), told


def make_tokenizer() -> CLIPTokenizer:
    """One token for each word of the captions. Any other word falls back to pieces and bytes."""
    phrases = [*USUAL_PHRASES.values(), *OPENINGS, "thing", *ATTRIBUTES["subject"], *ATTRIBUTES["colour"]]
    words = sorted(set(" ".join(phrases + [p for others in OTHER_PHRASES.values() for p in others]).split()))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(alphabet + [f"{byte}</w>" for byte in alphabet])}
    merges: list[tuple[str, str]] = []
    for word in words:
        while len(pieces := models.BPE(vocabulary, merges, end_of_word_suffix="</w>").tokenize(word)) > 1:
            merges.append((pieces[0].value, pieces[1].value))
            vocabulary.setdefault("".join(merges[-1]), len(vocabulary))
    vocabulary |= {"<|startoftext|>": len(vocabulary), "<|endoftext|>": len(vocabulary) + 1}
    return CLIPTokenizer(vocab=vocabulary, merges=merges, pad_token="<|endoftext|>", model_max_length=77)


def with_strange_words(caption: str, rng: random.Random) -> str:
    """Users write words that the model does not know, and those must not upset the ones that it does."""
    words = caption.split()
    for _ in range(rng.choice([0, 0, 1, 2])):
        strange = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 7))) + rng.choice(["", "", ","])
        if "thing" in words:
            words[words.index("thing")] = strange
        else:
            words.insert(rng.randint(0, len(words)), strange)
    return " ".join(words)


def train_text_encoder(tokenizer: CLIPTokenizer, seed: int) -> CLIPTextModel:
    """Each position learns to keep its own token, and the padding to sum up the caption, as in a real CLIP."""
    torch.manual_seed(seed)
    rng, end = random.Random(seed), tokenizer.eos_token_id
    sizes = {"hidden_size": WIDTH, "projection_dim": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 4}
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": end, "pad_token_id": end}
    encoder = CLIPTextModel(CLIPTextConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes, **ids))
    heads = torch.nn.ModuleDict({name: torch.nn.Linear(WIDTH, len(known) + 1) for name, known in ATTRIBUTES.items()})
    heads["token"] = torch.nn.Linear(WIDTH, len(tokenizer))
    optimizer = torch.optim.AdamW([*encoder.parameters(), *heads.parameters()], 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        drawn = [describe({name: rng.choice(known) for name, known in ATTRIBUTES.items()}, rng) for _ in range(BATCH)]
        drawn[0] = ("", {})
        texts = [with_strange_words(caption, rng) for caption, _ in drawn]
        tokens = tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt").input_ids
        hidden, is_pad = encoder(tokens).last_hidden_state, tokens == end
        loss = functional.cross_entropy(heads["token"](hidden[~is_pad]), tokens[~is_pad])
        for name, known in ATTRIBUTES.items():
            labels = torch.tensor([[*known, None].index(told.get(name)) for _, told in drawn])
            loss += functional.cross_entropy(heads[name](hidden[is_pad]), labels[:, None].expand_as(tokens)[is_pad])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 0:
            print(f"text {step}: {loss.item():.3f}", flush=True)
    return encoder
