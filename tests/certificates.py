"""A self-signed certificate for loopback, made by the `openssl` program."""

import subprocess
from pathlib import Path

# All in a file, since the system's own configuration may add extensions that clash.
CONFIG = """
[req]
prompt = no
distinguished_name = name
x509_extensions = extensions
[name]
CN = localhost
[extensions]
subjectAltName = DNS:localhost, IP:127.0.0.1
basicConstraints = critical, CA:TRUE
keyUsage = critical, digitalSignature, keyEncipherment, keyCertSign
subjectKeyIdentifier = hash
authorityKeyIdentifier = keyid
"""


def make_certificate(folder):
    """Returns the paths of the certificate, which is also its own authority, and of its key."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config, certificate, key = folder / "openssl.cnf", folder / "cert.pem", folder / "key.pem"
    config.write_text(CONFIG)
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-sha256", "-days", "2"]
    files = ["-config", config, "-out", certificate, "-keyout", key]
    subprocess.run([*command, *files], check=True, capture_output=True)
    return certificate, key
