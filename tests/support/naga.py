"""Compiles the shaders on standard input with naga, and prints the errors. It needs the environment of lavapipe.py."""

import json
import sys

import wgpu


def main():
    device = wgpu.gpu.request_adapter_sync().request_device_sync(required_features=["shader-f16", "subgroup"])
    errors = {}
    for name, code in json.load(sys.stdin).items():
        try:
            device.create_compute_pipeline(layout="auto", compute={"module": device.create_shader_module(code=code)})
        except wgpu.GPUError as error:
            errors[name] = str(error)
    json.dump(errors, sys.stdout)


if __name__ == "__main__":
    main()
