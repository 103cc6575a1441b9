"""The certificate that both of a gateway's ports present."""

import hashlib
import ssl
from pathlib import Path

from pydantic import field_validator

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.settings import Settings


class Tls(Settings):
    cert_file: Path  # PEM, with any intermediate certificates after it
    key_file: Path

    @field_validator("cert_file", "key_file")
    @classmethod
    def _from_anywhere(cls, path: Path) -> Path:
        """Gateways have another working folder. Links stay, since a renewal may move them."""
        return path.expanduser().absolute()

    def fingerprint(self) -> str | None:
        """None if this machine does not have the certificate."""
        try:
            return hashlib.sha256(self.cert_file.read_bytes()).hexdigest()
        except OSError:
            return None

    def check(self) -> None:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.cert_file, self.key_file, password="")  # never prompts
        except OSError as error:
            raise ConfigurationError(
                f"Cannot use {self.cert_file} and {self.key_file} for TLS. Give a PEM certificate "
                f"and its own unencrypted key. ({error.strerror})"
            ) from None
