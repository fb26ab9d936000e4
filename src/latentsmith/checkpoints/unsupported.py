"""What a sound file is, when it holds something that no family here can use."""

import re
from collections.abc import Collection

LAYER = r"(model\.|language_model\.)*layers\.\d+\."
# By the start of a key that only such a network has, in its own names or diffusers'. The first that matches counts.
NETWORKS = {
    r"distilled_guidance_layer\.": "Chroma",
    r"txt_in\.individual_token_refiner\.|context_embedder\.token_refiner\.": "HunyuanVideo or HunyuanImage",
    r"latent_in\.": "Hunyuan3D",
    r"mlp_t5\.": "Hunyuan-DiT",
    r"transformer_blocks\.\d+\.img_mod\.": "Qwen-Image",
    r"double_stream_blocks\.": "HiDream",
    r"double_layers\.|joint_transformer_blocks\.": "AuraFlow",
    r"patchify_proj\.": "LTX-Video",
    r"t_block\.|adaln_single\.": "PixArt or Sana",
    r"joint_blocks\.|pos_embed\.proj\.": "Stable Diffusion 3",
    r"head\.modulation|condition_embedder\.text_embedder\.": "Wan",
    r"siglip_embedder\.": "Z-Image Omni",
    r"dec_net\.": "a Z-Image that works on pixels",
    r"layers\.\d+\.adaLN_modulation\.1\.": "Lumina",
    r"time_caption_embed\.": "Lumina or OmniGen",
    r"(net\.)?blocks\.(block0\.|\d+\.adaln_modulation_)": "Cosmos or Anima",
    r"t5_yproj\.": "Mochi",
    r"clf\.1\.": "Stable Cascade",
    r".+\.time_stack\.": "Stable Video Diffusion",
    r".+\.motion_modules\.": "AnimateDiff",
    r"encoder_hid_proj\.weight": "Kolors or DeepFloyd IF",
    r"decoder\.conv_in\.(conv|conv3d)\.": "a video VAE",
    r"taesd_decoder\.|decoder\.layers\.\d+\.conv\.": "TAESD",
    LAYER + r"post_feedforward_layernorm\.": "Gemma",
    LAYER + r"self_attn\.k_proj\.bias": "Qwen2.5",
    LAYER + r"mlp\.experts\.": "a mixture of experts",
    r"encoder\.block\.1\.layer\.0\.SelfAttention\.relative_attention_bias": "UMT5",
}
# Things that go with a model, and what to do with each. A ControlNet has the first blocks of its denoiser.
CONTROLS = {
    r"input_hint_block\.|controlnet_|pos_embed_input\.|control_layers\.": (
        "a ControlNet, not a model. A UNet's goes after --controlnet."
    )
}
ACCESSORIES = CONTROLS | {
    r"ip_adapter\.": "an IP-Adapter, which latentsmith does not support.",
    r"redux_up\.": "FLUX.1 Redux, which latentsmith does not support.",
    r"emb_params$|clip_[lg]$": "a textual inversion embedding, which latentsmith does not support.",
    r"vision_model\.|v\.blk\.": "an image encoder, which latentsmith has no use for.",
}
# Tensors that say how a UNet must be sampled. Drawing without them would give another image.
SAMPLING = {
    r"edm_(mean|std)$": "is an EDM model with latents of its own, as Playground v2.5 is",
    r"edm_vpred\.": "predicts v on EDM's continuous schedule, as CosXL does",
}


def named(table: dict[str, str], keys: Collection[str]) -> str | None:
    """The table's words for the first of its patterns that any key starts with."""
    return next((words for pattern, words in table.items() if any(map(re.compile(pattern).match, keys))), None)
