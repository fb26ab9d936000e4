"""Prompts to fit an export's rounding to, and others to measure it with. They are of every length and manner."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

FITTING = (
    "",  # Guidance is against this one.
    "A crowded night market in Taipei after rain. Neon signs reflect in the puddles, steam rises from the food stalls, "
    "and two children share an umbrella while their grandmother counts out coins for the man who is grilling squid.",
    "portrait of an elderly fisherman, weathered face, grey beard, wool cap, soft window light, 85mm f/1.8, film grain",
    "watercolor illustration of a fox asleep under a birch tree",
    "masterpiece, best quality, 1girl, solo, long silver hair, school uniform, cherry blossoms, smile, looking at "
    "viewer, (detailed eyes:1.2), from_above, outdoors, wind, anime style, highres",
    'A poster that says "GRAND OPENING: 2 May 2031" in bold yellow letters on a dark blue background. Below it, in '
    "smaller type, are the address (48 Mill Road) and a price list: coffee $3.50, tea $2, cake $4.25.",
    "blurry, low quality, deformed hands, extra fingers, watermark, text, jpeg artifacts, cropped, overexposed",
    "Make the sky stormy and replace the car with a horse, but keep everything else as it is. Do not change her face "
    "or what she is wearing. If the second image has a logo, put it on the left door.",
    "Aerial view of terraced rice fields at dawn, with mist in the valleys and a narrow road that winds between them "
    "towards a village. The light is warm, the shadows are long, and nobody has come out to work yet.",
    "isometric 3D render of a tiny kitchen, pastel colors, clay style, octane, 4k, trending on artstation",
    "oil painting of three ripe pears and a copper jug on a wooden table, in the manner of the Dutch masters; dramatic "
    "shadows, cracked varnish, a fly on the rim, and half a lemon whose peel hangs over the edge",
    "a dog",
    "A diagram from a textbook, which explains how a heat pump works.\n\n1. The compressor (red) raises the pressure.\n"
    "2. The valve (blue) lowers it again.\n\nEach part is labelled, and arrows show the direction of the flow.",
    "Un gato negro duerme en el balcón. Ein altes Schloss im Nebel. Une femme lit près de la fenêtre. 雪山下的小木屋",
    "Screenshot of a settings page in a mobile app: dark mode, a search bar at the top, five rows with icons and "
    "switches, and a button named `Save changes`. Flat, minimal UI design, #1E90FF accents, 9:16.",
    "Cinematic still from a 1970s science fiction film. A huge robot kneels in the ruins of a cathedral as soldiers "
    "run past; smoke, sparks and dust fill the air. We see it from below, through a wide anamorphic lens.",
)
HELD_OUT = (
    "An astronaut plays the cello on a frozen lake, while the northern lights glow above the mountains behind her.",
    "a green bicycle leaning against a brick wall",
    "close-up photo of a hummingbird, shallow depth of field, golden hour",
    "pencil sketch, old lighthouse, rough waves, gulls, cross-hatching",
)
MOST_OWN = 8


class Prompts(NamedTuple):
    fitting: Sequence[str] = FITTING
    held_out: Sequence[str] = HELD_OUT


def choose_prompts(triggers: Sequence[str], examples: Sequence[str]) -> Prompts:
    """The export's own take turns with ours from the start, since a large denoiser sees only the first few."""
    trigger = ", ".join(triggers)
    held_out = [f"{trigger}, {each}" if trigger and number % 2 else each for number, each in enumerate(HELD_OUT)]
    own = [*[f"a photo of {trigger}"] * bool(trigger), *(each for each in examples if each not in held_out)]
    in_turn = chain.from_iterable(zip_longest(own[:MOST_OWN], FITTING))
    return Prompts([each for each in in_turn if each is not None], held_out)
