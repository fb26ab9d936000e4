"""A machine with NVIDIA cards, as torch and nvidia-smi would describe it. Nothing can be computed on them."""

import subprocess
from types import SimpleNamespace

import torch

RTX_4090, GTX_1080, RTX_5090 = ("RTX 4090", 24564, "8.9"), ("GTX 1080", 8192, "6.1"), ("RTX 5090", 32607, "12.0")
ARCHES = {
    "12.6": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
    "13.0": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120",
}


def pretend(monkeypatch, *cards, cuda="13.0", driver="581.29", starts=True):
    """`cuda` is torch's build, or None for the CPU's. `starts` is whether torch can start CUDA."""
    run = subprocess.run

    def smi(command, **options):
        if command[0] != "nvidia-smi":
            return run(command, **options)
        if not cards:
            raise FileNotFoundError(command[0])
        wants_capability = "compute_cap" in command[1]
        if wants_capability and int(driver.split(".")[0]) < 500:
            return SimpleNamespace(stdout='Field "compute_cap" is not a valid field to query.\n')
        rows = (", ".join(map(str, (driver, *card[: 2 + wants_capability]))) for card in cards)
        return SimpleNamespace(stdout="".join(f"{row}\n" for row in rows))

    def properties(device):
        assert cuda and starts, "CUDA cannot be started"
        name, mebibytes, capability = cards[device if isinstance(device, int) else device.index or 0]
        major, minor = map(int, capability.split("."))
        return SimpleNamespace(name=name, total_memory=mebibytes << 20, major=major, minor=minor)

    for name in ("CUDA_VISIBLE_DEVICES", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(subprocess, "run", smi)
    monkeypatch.setattr(torch, "__version__", f"2.13.0+{'cu' + cuda.replace('.', '') if cuda else 'cpu'}")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: ARCHES.get(cuda), raising=False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cuda and starts and cards))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards) if cuda else 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
