"""A real MinIO server, behind a TCP proxy that can simulate an outage."""

import os
import select
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import urllib.request
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import pytest

from tests.fault_injection import wait_until
from tests.local_cluster import find_free_port

MINIO_EXECUTABLE = shutil.which("minio", path=f"{Path(sys.prefix, 'minio/bin')}:{os.environ['PATH']}")
REQUIRES_MINIO = pytest.mark.skipif(not MINIO_EXECUTABLE, reason="requires minio, which `make test` installs")
USER = "tester"
PASSWORD = "a-secret-of-the-tests"
REGION = "us-east-1"
UNAVAILABLE_RESPONSE = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class S3Proxy(socketserver.ThreadingTCPServer):
    """Forwards connections to MinIO, or rejects them while `is_failing`. Its own methods bypass the proxy."""

    daemon_threads = True
    request_queue_size = 64
    is_failing = False
    rejected_count = 0

    def __init__(self, host, minio_port):
        super().__init__((host, 0), _ForwardingHandler)
        self.minio_port = minio_port
        self.environment = {
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_REGION": REGION,
            "AWS_ENDPOINT_URL": f"http://{host}:{self.server_address[1]}",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        credentials = {"aws_access_key_id": USER, "aws_secret_access_key": PASSWORD, "region_name": REGION}
        self._client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{minio_port}", **credentials)

    def create_bucket(self, name=None):
        name = name or uuid.uuid4().hex
        self._client.create_bucket(Bucket=name)
        return f"s3://{name}"

    def put_object(self, url, content=b""):
        bucket, _, key = str(url).removeprefix("s3://").partition("/")
        self._client.put_object(Bucket=bucket, Key=key, Body=content)

    def list_keys(self, url):
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", ())]


class _ForwardingHandler(socketserver.BaseRequestHandler):
    def handle(self):
        client = self.request
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.minio_port)) as minio:
            for connection in (client, minio):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                sender = select.select([client, minio], [], [])[0][0]
                data = sender.recv(1 << 16)
                if not data:
                    return
                if self.server.is_failing:
                    self.server.rejected_count += 1
                    client.sendall(UNAVAILABLE_RESPONSE if sender is client else b"")  # truncates a response in flight
                    return
                (minio if sender is client else client).sendall(data)


@contextmanager
def start_s3_server(directory, host="127.0.0.1"):
    """Yield an S3Proxy that listens on `host`. MinIO stores its data in `directory`."""
    port = find_free_port()
    environment = dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    environment |= {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD}
    environment |= {"HOME": str(directory), "PATH": os.environ["PATH"]}
    command = [MINIO_EXECUTABLE, "server", "--quiet", "--address", f"127.0.0.1:{port}", directory / "data"]
    server = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)

    def is_healthy():
        with suppress(OSError):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(f"http://127.0.0.1:{port}/minio/health/cluster", timeout=2).status == 200

    try:
        wait_until(is_healthy)
        with S3Proxy(host, port) as proxy:
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            yield proxy
            proxy.shutdown()
    finally:
        server.kill()
        server.wait()
