import math
import random

import pytest

from latentsmith import LatentsmithError
from latentsmith.data.buckets import Buckets


@pytest.mark.parametrize(("resolution", "multiple"), [(1024, 16), (512, 8), (768, 16), (256, 16), (400, 8), (16, 16)])
def test_every_shape_gets_a_crop_that_fits(resolution, multiple):
    buckets, rng = Buckets(resolution, multiple), random.Random(0)
    shapes = [(round(math.exp(rng.uniform(0, 9))), round(math.exp(rng.uniform(0, 9)))) for _ in range(500)]
    for width, height in [*shapes, (1, 1), (1, 9000), (9000, 1)]:
        crop = buckets.crop(width, height)
        assert crop.size[0] % multiple == crop.size[1] % multiple == 0
        assert 0.8 * resolution**2 <= math.prod(crop.size) <= resolution**2
        assert 0 <= crop.left <= crop.resized[0] - crop.size[0] and 0 <= crop.top <= crop.resized[1] - crop.size[1]
        assert crop.resized[0] == crop.size[0] or crop.resized[1] == crop.size[1]
        assert abs(crop.resized[0] * height - crop.resized[1] * width) <= max(width, height)  # Nothing is stretched.
        if resolution >= 256 and 1 / 4 <= width / height <= 4:
            assert math.prod(crop.size) / math.prod(crop.resized) > 0.93


def test_known_buckets():
    buckets = Buckets(1024, 16)
    sizes = [buckets.crop(*shape).size for shape in [(500, 500), (4032, 3024), (2000, 3000), (1920, 1080)]]
    assert sizes == [(1024, 1024), (1152, 896), (832, 1216), (1344, 768)]
    assert Buckets(1024, 16, square=True).crop(4032, 3024).size == (1024, 1024)


@pytest.mark.parametrize(("resolution", "words"), [(500, "496 or 512"), (0, "from 16"), (10**6, "8192")])
def test_impossible_resolutions_are_refused(resolution, words):
    with pytest.raises(LatentsmithError, match=words):
        Buckets(resolution, 16)
