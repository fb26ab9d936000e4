"""Pictures for a browser, and what stock diffusers makes of the same ones."""

import base64
import io

import diffusers
import numpy as np
import torch
from PIL import Image

IMG2IMG = {
    diffusers.StableDiffusionPipeline: diffusers.StableDiffusionImg2ImgPipeline,
    diffusers.LatentConsistencyModelPipeline: diffusers.LatentConsistencyModelImg2ImgPipeline,
    diffusers.StableDiffusionXLPipeline: diffusers.StableDiffusionXLImg2ImgPipeline,
    diffusers.FluxPipeline: diffusers.FluxImg2ImgPipeline,
    diffusers.Flux2KleinPipeline: diffusers.Flux2KleinInpaintPipeline,
}
# `call` is given `options`, in which each data address has become a File. Playwright is slow with arrays.
CALL = """async ([call, options]) => {
  const revive = async (each) => {
    if (Array.isArray(each)) return Promise.all(each.map(revive));
    return `${each}`.startsWith("data:") ? new File([await (await fetch(each)).blob()], "my picture.png") : each;
  };
  for (const [key, each] of Object.entries(options)) options[key] = await revive(each);
  const { width, height, data } = await eval(call)(options);
  return [width, height, data.join()];
}"""


def blotches(size, seed=0, mode="RGB"):
    cells = np.random.default_rng(seed).integers(0, 256, (6, 8, len(mode)), dtype=np.uint8)
    return Image.fromarray(cells).resize(size)


def encoded(image, kind="PNG", **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def address(given):
    if isinstance(given, list):
        return list(map(address, given))
    given = encoded(given) if isinstance(given, Image.Image) else given
    return f"data:;base64,{base64.b64encode(given).decode()}" if isinstance(given, bytes) else given


def image_from(page, call="model.generate", **options):
    """The ImageData that a function in the page gives. Options that are images or bytes reach it as files."""
    width, height, data = page.evaluate(CALL, [call, {key: address(each) for key, each in options.items()}])
    return Image.fromarray(np.array(data.split(","), dtype=np.uint8).reshape(height, width, 4)).convert("RGB")


def redraw(plain, prompt, image, *, strength, steps, guidance, seed):
    """By the stock img2img pipeline. klein's is for inpainting: all is masked, and the image is a reference too."""
    if hasattr(plain, "unet") and plain.unet.config.sample_size is None:  # Its check for old configs needs a number.
        plain.unet.register_to_config(sample_size=64)
    pipeline = IMG2IMG[type(plain)].from_pipe(plain)
    pipeline.set_progress_bar_config(disable=True)
    options = {
        "num_inference_steps": steps,
        "guidance_scale": guidance,
        "generator": torch.Generator().manual_seed(seed),
    }
    options |= {} if hasattr(plain, "unet") else {"width": image.width, "height": image.height}
    if isinstance(plain, diffusers.Flux2KleinPipeline):
        options["mask_image"] = Image.new("L", image.size, 255)
    return pipeline(prompt=prompt, image=image, strength=strength, **options).images[0]
