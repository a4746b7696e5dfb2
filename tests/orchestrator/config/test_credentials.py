"""No part of a URI that can contain a secret is printed or stored."""

import os
import socket
import subprocess
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.cli.entry_point import main
from orchestrator.config.credentials import get_public_address, redact_secrets
from orchestrator.config.sections import TrackingSettings
from orchestrator.tracking.store import TrackingStore
from tests.samples import CLI_PATH, snapshot_directory

# Secrets consist of letters that occur in no other part of the generated URIs and messages, in either case.
SECRET_LETTERS = "jkwxz"
secret_values = st.text(SECRET_LETTERS + SECRET_LETTERS.upper() + " @:/?#;&=%+-_.", min_size=1, max_size=12)
schemes = st.sampled_from(["https", "postgresql", "mysql+pymysql", "s3", "sqlite"])
locations = st.sampled_from(["db", "db:5432/runs", "host.test/a/b"])


@st.composite
def secret_uris(draw):
    """Draw a URI with a secret in its password, in its query or fragment, or in both."""
    userinfo = draw(st.just("") | secret_values.map("me:{}@".format))
    suffixes = st.builds("{}pass={}".format, st.sampled_from("?;#"), secret_values)
    suffix = draw(suffixes | st.just("") if userinfo else suffixes)
    return f"{draw(schemes)}://{userinfo}{draw(locations)}{suffix}"


def find_secret_letters(text):
    return set(text.lower()) & set(SECRET_LETTERS)


@pytest.mark.slow
@settings(max_examples=300)
@given(secret_uris())
def test_public_address_contains_no_secret(uri):
    assert not find_secret_letters(get_public_address(uri))


@pytest.mark.slow
@settings(max_examples=300)
@given(secret_uris(), st.sampled_from([str, str.upper, repr, quote, quote_plus, unquote_plus]))
def test_quoted_uri_is_redacted(uri, encode):
    assert not find_secret_letters(redact_secrets(f"cannot open {encode(uri)} or {uri}", uri))


@given(schemes, locations, st.text())
def test_uri_without_secrets_changes_no_text(scheme, location, text):
    assert redact_secrets(text, f"{scheme}://{location}") == text


PUBLIC_ADDRESSES = {
    "postgresql://me:hun@ter2@db:5432/runs?password=hush": "postgresql://db:5432/runs",
    "mysql://me:hun ter2@db/runs?passwd=hush": "mysql://db/runs",
    "https://host/mlflow?sv=1&sig=hush%2Bhun": "https://host/mlflow",
    "mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3Dhush": "mssql+pyodbc:///",
    "https://host/mlflow;session=hush#hun": "https://host/mlflow",
    "postgresql://me:hun/ter2?hush@db/runs": "postgresql://***",
    "https://host/?user=me@example.com&sig=hush": "https://***",
    "sqlite+pysqlcipher://:hush@/mlflow.db": "sqlite+pysqlcipher:///mlflow.db",
    "sqlite:////home/jo@example.com/mlflow.db": "sqlite:////home/jo@example.com/mlflow.db",
    "databricks://profile": "databricks://profile",
}


@pytest.mark.parametrize(("uri", "expected"), PUBLIC_ADDRESSES.items())
def test_public_address_keeps_scheme_host_and_path(uri, expected):
    assert get_public_address(uri) == expected


@pytest.mark.parametrize("uri", PUBLIC_ADDRESSES)
def test_fragments_of_a_uri_are_redacted(uri):
    message = redact_secrets(f"cannot reach {uri[12:]} or {uri.replace(' ', '%20').upper()}", uri).lower()
    assert message.startswith("cannot reach")
    assert [word for word in ("hun", "ter2", "hush") if word in message] == []


@pytest.fixture
def refused_address():
    """A loopback address that is bound but not listening, so that connections are refused."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


def assert_no_secret(*contents):
    for content in contents:
        assert [word for word in (b"hunter2", b"hush", b"Traceback") if word in content] == []


TRAIN_ARGUMENTS = ["train", "train.csv", "--out", "run", "--workers", "0", "--head", "ridge"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "uri",
    [
        "http://{address}/?sig=hunter2%2Fhush",
        "mssql+pyodbc:///?odbc_connect=PWD%3Dhunter2",
        "nonsense://{address}/x?passwd=hunter2",
        "sqlite:///other.db?passwd=hunter2",
    ],
)
def test_tracking_secret_reaches_no_output_or_file(uri, refused_address, blobs, capfd, caplog, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    flags = ["--tracking-uri", uri.format(address=refused_address)]
    assert main([*TRAIN_ARGUMENTS, *flags]) == 0
    main(["compare", *flags])
    assert_no_secret(("".join(capfd.readouterr()) + caplog.text).encode(), *snapshot_directory(".").values())


@pytest.mark.slow
def test_sidecar_prints_no_secret(refused_address, blobs):
    command = [CLI_PATH, *TRAIN_ARGUMENTS, "--tracking-uri", f"http://me:hunter2 hush@{refused_address}/?sig=hunter2"]
    environment = os.environ | {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1"}
    process = subprocess.run(command, capture_output=True, env=environment, check=True)
    assert b"cannot log to" in process.stderr
    assert_no_secret(process.stdout, process.stderr, *snapshot_directory(".").values())


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "s3://me:hunter2/x@bucket/data.csv", "--out", "run"],
        ["train", "s3://bucket/data.csv?sig=hunter2", "--out", "run"],
        ["train", "https://host/data.csv?sig=hunter2", "--out", "run"],
        ["train", "train.csv", "--out", "run", "--backbone", "https://host/weights?sig=hunter2"],
        ["train", "train.csv", "--out", "run", "--set", "tracking=mysql://me:hunter2@db"],
        ["train", "train.csv", "--out", "run", "--set", "tracking.artifacts=sftp://me:hunter2@host/x"],
        ["train", "--config", "invalid.yaml"],
        ["design", "--classes", "5", "--tracking-uri", "mysql://me:my hunter2@db"],
    ],
)
def test_error_message_omits_secret(arguments, blobs, capsys):
    Path("invalid.yaml").write_text("tracking: {uri: 'mysql://me:hunter2@db' x}")
    try:
        exit_code = main(arguments)
    except SystemExit as usage_error:
        exit_code = usage_error.code
    message = capsys.readouterr().err
    assert exit_code == 2
    assert "error" in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    ("uri", "expected"),
    [("mysql://db/runs", "mysql://me:hunter2@db/runs"), ("mysql://other/runs", "mysql://other/runs")],
)
def test_environment_supplies_credentials_only_for_the_same_address(uri, expected, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "mysql://me:hunter2@db/runs")
    assert TrackingStore(TrackingSettings(uri=uri)).uri == expected
