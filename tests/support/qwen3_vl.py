"""A tiny Qwen3-VL of the released depth, and its tokenizer, for the pipelines that read text with one."""

import transformers

from support import stock

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
SPECIALS += ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def tokenizer():
    return stock.byte_tokenizer(SPECIALS, chat_template=stock.CHATML)


def network(kind=transformers.Qwen3VLForConditionalGeneration):
    """Its rotary base is small, so that a wrong position shows in so narrow a head."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = stock.LANGUAGE | {"num_hidden_layers": 36, "head_dim": 16, "rope_parameters": rope}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0], "initializer_range": 0.1}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    ids = dict(zip(names, tokenizer().convert_tokens_to_ids(SPECIALS[-4:]), strict=True))
    return kind(transformers.Qwen3VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=False, **ids))
