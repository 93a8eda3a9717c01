"""Pairwise masks that cancel in a sum (Bonawitz et al., 2017, without recovering dropouts).

Each pair of sites agrees a secret by X25519, HKDF-SHA256 turns it into a key for this request, and
ChaCha20 turns that into a stream. One site adds the stream and the other subtracts it. Numbers are
fixed-point integers modulo 2¹⁹², held as 32-bit words with the lowest first.
"""

import json
from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from pymc_gibbs.errors import GibbsError, format_names

# Part of the file format: the words of a number, and how many of them lie after the point.
WORDS, FRACTION_WORDS = 6, 2
# This leaves room for the sum of a million sites.
MAX_MAGNITUDE = 2.0**106
# With two sites, each could subtract its share from the sum and read the other's.
MIN_SITES = 3
_WORD_SCALES = 2.0 ** (32 * (np.arange(WORDS) - FRACTION_WORDS))


def check_roster(keys: Sequence[tuple[str, str]]) -> None:
    """Require at least `MIN_SITES` sites, with distinct public keys."""
    if len(keys) < MIN_SITES:
        raise GibbsError(
            f"The roster has {len(keys)} sites, and masks need at least three: with two, each "
            "could read the other's share from the sum."
        )
    owners: dict[bytes, str] = {}
    for site, key in keys:
        if (
            owner := owners.setdefault(_parse_public_key(site, key).public_bytes_raw(), site)
        ) != site:
            raise GibbsError(
                f"The sites {format_names([owner, site])} have the same public key in the roster. "
                "Each site makes its own."
            )


def _parse_public_key(site: str, key: str) -> X25519PublicKey:
    try:
        return X25519PublicKey.from_public_bytes(bytes.fromhex(key))
    except TypeError, ValueError:
        raise GibbsError(
            f"The roster's entry for site {site!r} is not a public key, which is 64 hexadecimal "
            "digits. Ask the site for it again."
        ) from None


def mask_values(
    values: np.ndarray, site: str, private: bytes, keys: Sequence[tuple[str, str]], request: str
) -> np.ndarray:
    """Mask `values`, followed by a zero that verifies that the masks have cancelled."""
    values = np.append(np.clip(values, -MAX_MAGNITUDE, MAX_MAGNITUDE), 0.0)
    words = np.floor(np.abs(values)[:, None] / _WORD_SCALES) % 2**32
    total = words.astype(np.int64) * np.sign(values).astype(np.int64)[:, None]
    private_key = X25519PrivateKey.from_private_bytes(private)
    for other, key in keys:
        if other != site:
            try:
                secret = private_key.exchange(_parse_public_key(other, key))
            except ValueError as error:
                raise GibbsError(f"The public key of site {other!r} is not usable.") from error
            context = json.dumps(["pymc_gibbs mask", request, *sorted([site, other])]).encode()
            # The key serves for one stream, so the nonce may be fixed.
            cipher = algorithms.ChaCha20(
                HKDF(SHA256(), 32, None, context).derive(secret), bytes(16)
            )
            stream = Cipher(cipher, None).encryptor().update(bytes(4 * total.size))
            mask = np.frombuffer(stream, "<u4").reshape(total.shape)
            total = total + mask if site < other else total - mask
    return _propagate_carries(total).astype("<u4").ravel()


def sum_masked_shares(shares: Iterable[np.ndarray]) -> np.ndarray | None:
    """Add up every site's masked values. Return None if the masks do not cancel."""
    total = _propagate_carries(
        np.asarray(sum(s.astype(np.int64) for s in shares)).reshape(-1, WORDS)
    )
    if total[-1].any():
        return None
    signs = np.where(total[:-1, -1] >= 2**31, -1, 1)
    return signs * (_propagate_carries(total[:-1] * signs[:, None]) @ _WORD_SCALES)


def _propagate_carries(words: np.ndarray) -> np.ndarray:
    """Carry from each word to the next, and drop what overflows the last."""
    for word in range(WORDS - 1):
        words[:, word + 1] += words[:, word] >> 32
    return words & 0xFFFFFFFF
