"""Logging to a real `mlflow server`, behind a proxy that injects failures."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from mlflow import MlflowClient

from orchestrator import compare, load_model
from tests.fault_injection import wait_until
from tests.local_cluster import find_free_port
from tests.samples import train_small_model

pytestmark = pytest.mark.slow


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@pytest.fixture(scope="module")
def server_port(module_directory, empty_database):
    shutil.copyfile(empty_database, module_directory / "mlflow.db")
    port = find_free_port()
    command = [Path(sys.executable).with_name("mlflow"), "server", "--port", str(port), "--workers", "1"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen(command, cwd=module_directory, env=environment, start_new_session=True)
    try:
        wait_until(lambda: is_listening(port))
        yield port
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.fixture
def proxy(server_port):
    """A server that forwards `remaining_requests` requests to MLflow, and then responds with status 503."""

    class ProxyHandler(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status = 503
            content = b""
            if self.server.remaining_requests:
                self.server.remaining_requests -= 1
                connection = HTTPConnection("127.0.0.1", server_port)
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                status = response.status
                content = response.read()
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_PATCH = forward_request

    with ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("request_count", [0, 9, 13, 18])
def test_run_is_logged_once_after_the_server_recovers(request_count, proxy, blobs, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{proxy.server_port}")
    experiment_name = f"outage after {request_count} requests"
    settings = {"tracking.enabled": True, "tracking.experiment": experiment_name}
    proxy.remaining_requests = request_count
    first_metrics = train_small_model(head="ridge", settings=settings)
    assert "logs it later" in caplog.text

    proxy.remaining_requests = 1000
    second_metrics = train_small_model(head="ridge", settings=settings)
    client = MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name(experiment_name).experiment_id])
    assert second_metrics == first_metrics | {"mlflow_run_id": run.info.run_id}
    assert run.info.status == "FINISHED"
    assert run.data.metrics["accuracy"] == first_metrics["accuracy"]
    assert len(client.get_metric_history(run.info.run_id, "accuracy")) == 1
    assert len(client.load_table(run.info.experiment_id, "columns.json")) == first_metrics["columns"]
    logged_model = load_model(f"runs:/{run.info.run_id}/model")
    assert logged_model.predict("test.csv") == load_model("run").predict("test.csv")


def test_comparison_downloads_the_artifacts_of_a_server(server_port, blobs):
    store = {"tracking_uri": f"http://127.0.0.1:{server_port}", "experiment": "compared"}
    metrics = train_small_model(head="ridge", settings={"tracking.enabled": True}, **store)
    assert compare(**store).table["accuracy"].to_pylist() == [metrics["accuracy"]]
