"""Starts a local fleet, pushes the example fine-tunes, shows them off, and keeps serving.

`make run` runs this. Arguments go to `lorafleet serve`.
"""

import argparse
import http.client
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import lorafleet
from lorafleet.cli.output import echo
from lorafleet.local import key_file

HOST = "127.0.0.1"
PROMPT = "What is the sun?"
ADAPTERS = sorted(file.parent for file in Path(__file__).parent.glob("adapters/*/*.safetensors"))
LORAFLEET = Path(sys.executable).with_name("lorafleet")


class Fleet:
    """`lorafleet serve` as a child, which stops when this process is told to."""

    def __init__(self, arguments: list[str]) -> None:
        self.told_to_stop = False
        self.process = subprocess.Popen([LORAFLEET, "serve", *arguments])
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._stop)

    def wait_until_ready(self, http_port: int) -> bool:
        while self.process.poll() is None and not self.told_to_stop:
            if is_ready(http_port):
                return True
            time.sleep(0.25)
        return False

    def _stop(self, *signal_arguments: object) -> None:
        self.told_to_stop = True
        self.process.terminate()


def is_ready(http_port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection(HOST, http_port, timeout=2)) as connection:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False


def require_free(port: int, flag: str) -> None:
    """Exit if the port is taken, since another fleet's /readyz could pass for ours."""
    try:
        socket.create_server((HOST, port)).close()
    except (OSError, OverflowError) as error:
        sys.exit(
            f"Cannot listen on port {port}: {error}\nIf a fleet is already running, stop it. "
            f'Or choose another port: make run ARGS="{flag} PORT"'
        )


def find_key(grpc_port: int) -> tuple[str, str]:
    """Return the fleet's key, and shell text that expands to it."""
    file = key_file(grpc_port)
    kept = file.read_text().strip() if file.exists() else ""
    key = os.environ.get("LORAFLEET_ADMIN_KEY") or kept
    return key, f"$(cat {shlex.quote(str(file))})" if key == kept else "$LORAFLEET_ADMIN_KEY"


def push_examples(client: lorafleet.Client) -> list[str]:
    """Push the example adapters, and return the names that can now be called."""
    before = {each.name: each.current.digest for each in client.adapters() if each.current}
    names = []
    for folder in ADAPTERS:
        try:
            version = client.model(folder.name).push(folder)
        except lorafleet.InvalidRequestError as error:  # as when --model names another base
            echo(f"Could not push {folder.name}: {error}")
            continue
        outcome = "was already there" if before.get(folder.name) == version.digest else "is pushed"
        echo(f"{version.name}@{version.number} {outcome}.")
        names.append(version.name)
    return names


def show_answers(client: lorafleet.Client, names: list[str]) -> None:
    echo(f'\nAsking each "{PROMPT}"')
    for name in names:
        echo(f"\n{name}:\n    ", end="")
        for part in client.model(name).stream_chat(PROMPT, temperature=0, max_tokens=60):
            echo(part.text.replace("\n", "\n    "), end="")
        echo(" ..." if part.finish_reason == "length" else "")


def show_calls(name: str, address: str, http_port: int, shell_key: str) -> None:
    question = "Tell me about the sea."
    message = {"role": "user", "content": question}
    body = json.dumps({"model": name, "messages": [message], "temperature": 0, "max_tokens": 60})
    echo(f"""
Try it from another terminal, with the SDK:

LORAFLEET_API_KEY="{shell_key}" {shlex.quote(sys.executable)} -c '
import lorafleet
model = lorafleet.Client("{address}").model("{name}")
print(model.chat("{question}", temperature=0, max_tokens=60).text)'

or with the OpenAI API:

curl -sS --noproxy {HOST} http://{HOST}:{http_port}/v1/chat/completions \\
  -H "Authorization: Bearer {shell_key}" \\
  -H "Content-Type: application/json" \\
  -d {shlex.quote(body)}

or in the console, at http://{HOST}:{http_port}/console. This prints the key to sign in with:

echo "{shell_key}"

Serving. Ctrl-C stops the fleet.""")


def demonstrate(grpc_port: int, http_port: int) -> None:
    key, shell_key = find_key(grpc_port)
    with lorafleet.Client(f"{HOST}:{grpc_port}", key, tls=False) as client:
        names = [client.status().pools[0].base, *push_examples(client)]
        show_answers(client, names)
        show_calls(names[-1], client.address, http_port, shell_key)


def main() -> int:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--grpc-port", type=int, default=50051)
    parser.add_argument("--http-port", type=int, default=8080)
    ports, others = parser.parse_known_args()
    arguments = ["--replicas", "2", *others]
    for flag, port in (("--grpc-port", ports.grpc_port), ("--http-port", ports.http_port)):
        require_free(port, flag)
        arguments += [flag, str(port)]

    fleet = Fleet(arguments)
    try:
        if fleet.wait_until_ready(ports.http_port):
            demonstrate(ports.grpc_port, ports.http_port)
        status = fleet.process.wait()
    except lorafleet.LorafleetError as error:
        if not fleet.told_to_stop:
            echo(f"Error: {error}", file=sys.stderr)
        status = 1
    finally:
        fleet.process.terminate()
        fleet.process.wait()
    return 0 if fleet.told_to_stop else status


if __name__ == "__main__":
    sys.exit(main())
