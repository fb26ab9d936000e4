"""One job over several devices, several parts, a bucket and a cluster gives what one plain process gives."""

import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress

import fsspec
import psutil
import pytest
import torch
from safetensors.torch import load
from support import servers
from support.datasets import picture, write_files, write_photos
from support.messy import encode, tar
from torch.utils.data import DataLoader

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.families.autoencoder import Encoder
from latentsmith.families.registry import open_model
from latentsmith.precompute import tuning
from latentsmith.precompute.work import CaptionWork, Task, Wanted
from latentsmith.runtime.devices import Placement
from latentsmith.store import garbage, upkeep
from latentsmith.store.shelf import Store


def pictures_tar(numbers):
    members = ({f"{n}.png": encode(picture(n)), f"{n}.txt": f"caption {n % 40}".encode()} for n in numbers)
    return tar({name: data for pair in members for name, data in pair.items()})


def stored(location):
    """Every tensor of a store, by shelf and key."""
    filesystem, root = fsspec.url_to_fs(str(location))
    filesystem.invalidate_cache()
    shards = filesystem.glob(f"{root}/*/*/shards/*")
    return {
        (path.split("/")[-3], key): value for path in shards for key, value in load(filesystem.cat_file(path)).items()
    }


def test_every_device_draws_on_one_tar(tmp_path, models, monkeypatch):
    source = write_files(tmp_path / "source", {"0.tar": pictures_tar(range(70))})
    alone = latentsmith.cache(source, models("sd15"), store=tmp_path / "alone", device="cpu")
    forward, copies, both = Encoder.forward, set(), threading.Barrier(2)

    def meeting(encoder, pixels):
        if encoder not in copies:
            copies.add(encoder)
            both.wait(60)
        return forward(encoder, pixels)

    monkeypatch.setattr(Encoder, "forward", meeting)
    shared = latentsmith.cache(source, models("sd15"), store=tmp_path / "shared", device="cpu,cpu")
    assert len(copies) == 2 and shared | {"store": ""} == alone | {"store": ""}
    torch.testing.assert_close(stored(tmp_path / "shared"), stored(tmp_path / "alone"), rtol=0, atol=0)


def test_several_devices_in_a_fresh_process(tmp_path, models):
    source = write_files(tmp_path, {"0.tar": pictures_tar(range(70))})
    command = [sys.executable, "-m", "latentsmith", "cache", source, "--model", models("sd15"), "--device", "cpu,cpu"]
    assert json.loads(subprocess.check_output([*command, "--json"]))["samples"] == 70


def test_sidecars_do_not_starve_a_part(tmp_path, models):
    write_files(tmp_path, {f"{n}.{kind}": pictures_tar([n]) for n in range(4) for kind in ("idx", "tar")})
    assert [latentsmith.cache(tmp_path, models("sd15"), part=(part, 2))["samples"] for part in (0, 1)] == [2, 2]


def test_a_failing_device_stops_the_job(tmp_path, models, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Encoder, "forward", fail)
    with pytest.raises(LatentsmithError, match="Out of memory while encoding"):
        latentsmith.cache(write_files(tmp_path, {"0.tar": pictures_tar(range(70))}), models("sd15"), device="cpu,cpu")


@pytest.mark.parametrize("first", [0, 1])
def test_parts_add_up_to_the_whole(tmp_path, models, first):
    source = write_files(write_photos(tmp_path / "source", 5), {"a.tar": pictures_tar(range(10, 14)), "clip.mp4": b""})
    whole = latentsmith.cache(source, models("sd15"), store=tmp_path / "whole")
    parts = [
        latentsmith.cache(source, models("sd15"), store=tmp_path / "parts", part=f"{first + i}/8") for i in range(8)
    ]
    assert (
        [sum(part[key] for part in parts) for key in ("input", "samples")]
        == [whole["input"], whole["samples"]]
        == [10, 9]
    )
    assert sum(part["latents"]["encoded"] for part in parts) == 9 and min(part["input"] for part in parts) == 0
    torch.testing.assert_close(stored(tmp_path / "parts"), stored(tmp_path / "whole"))
    with pytest.raises(LatentsmithError, match="I/N"):
        latentsmith.cache(source, models("sd15"), part="9/8")


@pytest.mark.parametrize("name", ["sd15", "flux2-dev"])
def test_batches_give_the_same_entries(tmp_path, models, name):
    write_files(write_photos(tmp_path / "source", 7), {"1.txt": "a far longer caption than the others", "2.txt": ""})
    for size in (1, 3):
        latentsmith.cache(tmp_path / "source", models(name), store=tmp_path / str(size), batch_size=size, device="cpu")
    torch.testing.assert_close(stored(tmp_path / "3"), stored(tmp_path / "1"), rtol=0, atol=1e-4)


def test_tuning_changes_only_rounding(monkeypatch):
    class Wide(torch.nn.Sequential):
        def forward(self, pixels):
            return {"mean": super().forward(pixels)}

    torch.manual_seed(0)
    network, pixels = Wide(*(torch.nn.Conv2d(n, 64, 3, padding=1) for n in (3, 64, 64))), torch.randn(3, 3, 40, 24)
    with torch.no_grad():
        expected = network(pixels)
        for device in ("cuda", "cpu"):  # The first is timed as on a GPU, although its tensors are here.
            tuned = tuning.TunedEncoder(network, Placement(torch.device(device), torch.float32), may_split=True)
            torch.testing.assert_close(tuned(pixels), expected, rtol=0, atol=1e-4)
    assert (type(network[1]) is not torch.nn.Conv2d) == torch._nnpack_available()


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    if not (program := shutil.which("weed")) and not os.environ.get("CI"):
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    with (
        servers.s3_server(program, tmp_path_factory.mktemp("s3")) as environment,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in environment.items():
            patch.setenv(name, value)
        s3 = fsspec.filesystem("s3")
        s3.mkdir("bucket")
        yield s3


@pytest.fixture(scope="module")
def cluster(bucket, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("workers")))
        with servers.ray_cluster() as started:
            yield started


def test_source_store_and_weights_on_s3(bucket, photos, models, tmp_path, train):
    bucket.put(f"{photos}/", "bucket/photos/", recursive=True)
    for name in ("sd15", "reason1"):
        bucket.put(f"{models(name)}/", f"bucket/{name}/", recursive=True)
    options = {"model": "s3://bucket/sd15", "store": "s3://bucket/store"}
    assert latentsmith.cache("s3://bucket/photos", **options)["latents"] == {"encoded": 4, "reused": 0}
    assert latentsmith.cache("s3://bucket/photos", **options)["latents"] == {"encoded": 0, "reused": 4}
    latentsmith.cache(photos, models("sd15"), store=tmp_path / "here")
    torch.testing.assert_close(stored("s3://bucket/store"), stored(tmp_path / "here"))
    assert len(list(DataLoader(latentsmith.CachedDataset("s3://bucket/photos", **options), num_workers=1))) == 4
    assert (train(source="s3://bucket/photos", store="s3://bucket/store") / "lora.safetensors").exists()

    bucket.pipe("bucket/photos/0.png", encode(picture(99)))
    assert latentsmith.cache("s3://bucket/photos", **options)["latents"] == {"encoded": 1, "reused": 3}
    assert garbage.gc("s3://bucket/store", delete=True, runs_only=True)["entries"] == 1
    assert upkeep.verify("s3://bucket/store")["checked"] == 9

    remote, local = (latentsmith.embed(["a"], model)["a"] for model in ("s3://bucket/reason1", models("reason1")))
    torch.testing.assert_close(remote, local)


def test_wrong_credentials_are_a_clear_error(bucket, photos, models):
    for arguments in (["store", "status", "s3://bucket/store"], ["cache", photos, "--model", "s3://bucket/sd15"]):
        environment = os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"}
        done = subprocess.run(
            [sys.executable, "-m", "latentsmith", *arguments], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 2 and done.stderr.startswith("Error: ") and "s3://bucket" in done.stderr


def test_ray_on_s3_with_a_worker_killed_and_a_tar_damaged(bucket, cluster, models, tmp_path):
    address, head = cluster
    tars = {f"{n}.tar": pictures_tar(range(100 + n * 60, 160 + n * 60)) for n in range(8)}
    source = write_files(write_photos(tmp_path / "source", 40), tars | {"3.tar": tars["3.tar"][:100_000], "0.png": b""})
    bucket.put(f"{source}/", "bucket/ray-source/", recursive=True)
    flags = ["--model", models("sd15"), "--store", "s3://bucket/ray", "--ray", address, "--workers", "2", "--json"]
    command = [sys.executable, "-m", "latentsmith", "cache", "s3://bucket/ray-source", *flags]

    def commits():
        bucket.invalidate_cache()
        return bucket.glob("bucket/ray/latents/*/commits/*")

    def busy_workers():
        found = []
        for process in head.children(recursive=True):
            with suppress(psutil.Error):
                found += [process] * ("MapWorker" in "".join(process.cmdline()[:1]))
        return found

    with servers.started(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        servers.wait_until(lambda: job.poll() is not None or (commits() and len(busy_workers()) == 2), "a commit", 300)
        assert job.poll() is None, job.communicate()
        committed, workers = commits(), busy_workers()
        workers[0].kill()
        out, err = job.communicate(timeout=600)
    assert len(workers) == 2 and len(committed) < len(commits())
    assert job.returncode == 2 and "3.tar is truncated" in err and "Traceback" not in err, err

    with pytest.raises(LatentsmithError) as local:
        latentsmith.cache(source, models("sd15"), store=tmp_path / "local", device="cpu")
    summary = json.loads(out)
    assert summary | {"store": ""} == local.value.summary | {"store": ""}
    assert summary["input"] == summary["samples"] + len(summary["skipped"]) and summary["samples"] > 7 * 60 + 39
    torch.testing.assert_close(stored("s3://bucket/ray"), stored(tmp_path / "local"))
    counts = upkeep.verify("s3://bucket/ray")["checked"], upkeep.verify(tmp_path / "local")["checked"]
    assert counts[0] == counts[1]  # Nothing that was committed was encoded again.


def test_a_retried_task_keeps_what_its_lost_worker_committed(models, tmp_path, loads):
    from latentsmith.precompute.cluster import _Encoder

    work = CaptionWork(Store(tmp_path), torch.float32, None, open_model(models("sd15")).text)
    tasks = [Task([Wanted(key, key) for key in "ab"])]
    assert _Encoder(work, "cpu")(tasks) == _Encoder(work, "cpu")(tasks) == [("a", None), ("b", None)]
    assert loads == ["text_encoder"]
    with pytest.raises(LatentsmithError, match="not shared"):
        _Encoder(work, "cpu", f"{tmp_path}/uses/seen only by the driver")(tasks)


def test_a_cluster_that_is_not_there(photos, models, cli):
    done = cli("cache", photos, "--model", models("sd15"), "--ray", f"127.0.0.1:{servers.free_ports(1)[0]}")
    assert done.code == 2 and "Cannot join the Ray cluster" in done.err
