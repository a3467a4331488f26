"""Real servers on loopback, for as long as a test needs them. `make test-slow` installs them if it can."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from importlib import util
from pathlib import Path

import pytest

from .ranks import free_port, wait_until


def _program(name):
    return shutil.which(name, path=f"{Path(sys.prefix).parent / 'servers/bin'}{os.pathsep}{os.environ['PATH']}")


def _needs(program, client):
    skip = pytest.mark.skipif(
        not (_program(program) and util.find_spec(client)), reason=f"needs {program} and {client}"
    )
    return lambda test: pytest.mark.slow(skip(test))


needs_s3 = _needs("minio", "s3fs")
needs_redis = _needs("redis-server", "redis")


@contextlib.contextmanager
def _serving(command, is_up, **variables):
    process = subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL)
    try:
        wait_until(lambda: process.poll() is not None or is_up())
        assert process.poll() is None
        yield process
    finally:
        process.kill()
        process.wait()


def _answers(port, request, reply):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 5) as connection:
        connection.sendall(request)
        return reply in connection.recv(100)
    return False


@contextlib.contextmanager
def s3(folder):
    """Gives the server's process, and the variables with which a client reaches its bucket `kernels` and no other."""
    port = free_port()
    (folder / "data" / "kernels").mkdir(parents=True)
    addresses = ["--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{free_port()}"]
    command = [_program("minio"), "server", "--quiet", "--certs-dir", folder / "certs", *addresses, folder / "data"]
    own = {"MINIO_ROOT_USER": "dummy", "MINIO_ROOT_PASSWORD": "dummy-key", "HOME": str(folder)}
    own |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER"), "off")
    is_up = lambda: _answers(port, b"GET /minio/health/cluster HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n", b" 200 ")
    with _serving(command, is_up, **own) as process:
        yield (
            process,
            {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
                "AWS_ACCESS_KEY_ID": "dummy",
                "AWS_SECRET_ACCESS_KEY": "dummy-key",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "no_proxy": "127.0.0.1",
            },
        )


@contextlib.contextmanager
def redis(folder):
    port = free_port()
    command = [_program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]
    with _serving(command, lambda: _answers(port, b"PING\r\n", b"PONG")):
        yield port
