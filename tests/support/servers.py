"""A real S3 server and a real Ray cluster, both on loopback alone."""

import json
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil

# Even with its dashboard and usage statistics off, Ray starts a process that asks the clouds' metadata addresses
# where it is, and reports that statistics are off. This head node starts without that process.
RAY_HEAD = """
import sys, ray, ray._private.node
ray._private.node.Node.start_api_server = lambda *arguments, **options: None
context = ray.init(address="local", num_cpus=2, num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1",
                   object_store_memory=200 * 2**20, logging_level="error", log_to_driver=False)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


@contextmanager
def started(command, **options):
    """Run a server, and afterwards end it and everything that it started."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_until(condition, what, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return result


@contextmanager
def s3_server(program, folder):
    """Yield the environment that reaches it."""
    keys = {"accessKey": "test-key", "secretKey": "test-secret"}
    identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3": "true", "s3.config": folder / "s3.json"}
    flags |= {"s3.port.iceberg": 0, "master.telemetry": "false", "master.peers": "none", "volume.max": 16}
    flags |= {"master.volumeSizeLimitMB": 64, "volume.minFreeSpace": "10MiB"}
    command = [program, "server", *(f"-{name}={value}" for name, value in (flags | ports).items())]
    with (folder / "log").open("wb") as log, started(command, cwd=folder, stdout=log, stderr=log):

        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

        wait_until(is_listening, "the S3 server")
        yield {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": keys["accessKey"],
            "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }


@contextmanager
def ray_cluster():
    """Yield its address, and its first process."""
    with started([sys.executable, "-c", RAY_HEAD], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address, psutil.Process(head.pid)
