"""Loaded as sitecustomize: logs each host that a process resolves or connects to, and blocks all but loopback."""

import os
import sys

LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost", "::ffff:127.0.0.1")


def audit_event(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname") and arguments[0]:
        host = arguments[0]
    else:
        return
    write_log_line("loopback" if host in LOOPBACK_HOSTS else f"external {host}")
    if host not in LOOPBACK_HOSTS:
        raise OSError(f"blocked: {host}")


def write_log_line(text):
    with open(os.environ["NETWORK_AUDIT_LOG"], "a") as log:  # noqa: PTH123 - runs before any import
        log.write(f"{text} {os.path.basename(sys.orig_argv[-1])} {' '.join(sys.orig_argv[1:3])}\n")  # noqa: PTH119


write_log_line("started")
sys.addaudithook(audit_event)
