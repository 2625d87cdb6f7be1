"""A real S3 server on loopback: SeaweedFS, if `weed` is on the path."""

import json
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack

KEYS = ("dummy-access-key", "dummy-secret-key")
_SERVICES = ("master", "volume", "filer", "s3")


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Seaweed:
    keys = KEYS

    def __init__(self, folder):
        identity = {"name": "tests", "credentials": [{"accessKey": KEYS[0], "secretKey": KEYS[1]}]}
        config = {"identities": [identity | {"actions": ["Admin", "Read", "Write", "List"]}]}
        (folder / "s3.json").write_text(json.dumps(config))
        names = [f"-{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['-s3.port']}",
            "AWS_ACCESS_KEY_ID": KEYS[0],
            "AWS_SECRET_ACCESS_KEY": KEYS[1],
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1"]
        command += [f"-dir={folder}", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
        command += ["-master.volumeSizeLimitMB=64", *(f"{name}={port}" for name, port in ports.items())]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)

    def wait_until_up(self):
        from s3fs import S3FileSystem

        self.files = S3FileSystem(key=KEYS[0], secret=KEYS[1], endpoint_url=self.environment["AWS_ENDPOINT_URL"])
        deadline = time.monotonic() + 90
        while True:
            try:
                self.files.call_s3("create_bucket", Bucket=(bucket := f"bucket-{uuid.uuid4().hex[:8]}"))
                self.files.pipe_file(f"{bucket}/first", b"up")
                self.bucket = bucket
                return
            except Exception:
                assert self.process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.3)

    def new_store(self):
        return f"s3://{self.bucket}/{uuid.uuid4().hex}"
