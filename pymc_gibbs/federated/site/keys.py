"""A site's private key, and its log of answered requests."""

import hmac
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.federated.files import masks
from pymc_gibbs.federated.files.container import KEY_FORMAT, PathLike
from pymc_gibbs.federated.files.message import Round, hash_roster
from pymc_gibbs.federated.site.model import validate_site_name

MAX_KEY_BYTES = 4096


class Key:
    """The secret with which a site masks its shares. Make one with `generate`.

    A key logs the requests that it has answered, since one mask on two different answers would
    reveal their difference. A saved key keeps that log beside its file, in ``FILE.answered``.

    Attributes
    ----------
    site : str
    public : str
        What the other sites need. It is no secret, and goes into the roster.

    Examples
    --------
    >>> key = pg.federated.Key.generate("north")
    >>> len(key.public)
    64
    """

    def __init__(self, site: str, private: bytes) -> None:
        self.site, self._private = validate_site_name(site), private
        self.public = (
            X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw().hex()
        )
        self._answered: list[list[str]] = []
        self._ledger: Path | None = None

    @classmethod
    def generate(cls, site: str) -> Key:
        """Make a new key for a site, from the operating system's randomness."""
        return cls(site, X25519PrivateKey.generate().private_bytes_raw())

    def save(self, path: PathLike) -> Path:
        """Write the key to a new file that only its owner can read. It never overwrites one."""
        content = {"format": KEY_FORMAT, "site": self.site, "private": self._private.hex()}
        with _explain_os_errors(path, "write"):
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with open(descriptor, "w", encoding="ascii") as file:
                file.write(json.dumps(content) + "\n")
        answers, self._ledger = self._read_answers(), _get_ledger_path(path)
        for answer in answers:
            self._record_answer(answer)
        return Path(path)

    @classmethod
    def load(cls, path: PathLike) -> Key:
        """Read a key that `save` wrote."""
        with _explain_os_errors(path, "read"), open(path, "rb") as file:
            text = file.read(MAX_KEY_BYTES)
        try:
            content = json.loads(text)
            key = cls(content["site"], bytes.fromhex(content["private"]))
        except ValueError, TypeError, LookupError:
            # The cause could quote the secret.
            raise GibbsError(f"{os.fspath(path)!r} is not a pymc_gibbs key file.") from None
        key._ledger = _get_ledger_path(path)
        return key

    def check(self, stage: Round, site: str) -> None:
        """Require a roster under which the share of `site` is masked."""
        if site != self.site:
            raise GibbsError(f"The key is that of site {self.site!r}, and not of {site!r}.")
        if not stage.masked:
            raise GibbsError(
                f"The request has no public keys, so the share of site {site!r} would not be "
                "masked. Ask for one made by pg.federated.start(model, {site: key.public, ...})."
            )
        masks.check_roster(stage.keys)
        if dict(stage.keys)[site] != self.public:
            raise GibbsError(
                f"The roster gives site {site!r} another public key than that of this key, which "
                f"is {self.public}. Use the key that the study lists."
            )

    def mask(self, values: np.ndarray, stage: Round, data: str, *, vouched: bool) -> np.ndarray:
        """Mask `values` for the data fingerprint `data`. `vouched` allows a new roster."""
        data = hmac.new(self._private, data.encode(), "sha256").hexdigest()[:32]
        answer = [stage.request, hash_roster(stage.keys), data]
        answers = self._read_answers()
        if any(old[0] == answer[0] and old != answer for old in answers):
            raise GibbsError(
                f"Site {self.site!r} has already answered this request from other data, and two "
                "answers under one mask would show their difference. Send the first answer "
                "again, or ask for a new request."
            )
        rosters = {old[1] for old in answers if old[-1] == data}
        if not vouched and rosters and answer[1] not in rosters:
            raise GibbsError(
                f"Site {self.site!r} has answered from these data under another roster, and the "
                "two sums would show the sites that they differ by. If the study has agreed on "
                "the new roster, pass it as roster=."
            )
        words = masks.mask_values(values, self.site, self._private, stage.keys, stage.request)
        if answer not in answers:
            self._record_answer(answer)
        return words

    def _read_answers(self) -> list[list[str]]:
        if self._ledger is None or not self._ledger.exists():
            return list(self._answered)
        with _explain_os_errors(self._ledger, "read"):
            lines = self._ledger.read_text(encoding="ascii", errors="replace").splitlines()
        return self._answered + [line.split() for line in lines if len(line.split()) == 3]

    def _record_answer(self, answer: list[str]) -> None:
        if self._ledger is not None:
            with (
                _explain_os_errors(self._ledger, "write"),
                open(self._ledger, "a", encoding="ascii") as file,
            ):
                file.write(" ".join(answer) + "\n")
        self._answered.append(answer)

    def __repr__(self) -> str:
        return f"Key of site {self.site!r}, with the public key {self.public}"


def _get_ledger_path(path: PathLike) -> Path:
    return Path(f"{Path(path).resolve()}.answered")


@contextmanager
def _explain_os_errors(path: PathLike, verb: str) -> Iterator[None]:
    try:
        yield
    except FileExistsError as error:
        raise GibbsError(
            f"{os.fspath(path)!r} exists, and a key is never overwritten. Use that key, or give "
            "the new one another file."
        ) from error
    except OSError as error:
        raise GibbsError(f"Cannot {verb} {os.fspath(path)!r}: {error.strerror}.") from error
