"""Tells by a setting's name whether its value is a secret.

A name is read as words, so `keypoints`, `bypass` and `author` mark nothing. Training has keys, tokens and passes of its
own: there the word before decides, and where it cannot, the look of the value.
"""

from __future__ import annotations

import re


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


_SURE = re.compile(
    r"\w*(?:passw(?:or)?ds?|passphrase|secrets?|credentials?|webhooks?|pwd)|creds?|psw|dsn|jwt|bearer|cookies?"
    r"|authorization|conn(?:ection)?str(?:ing)?|hookurl"
)
_AMBIGUOUS = re.compile(r"\w*token|tokens|keys?|pass|pw|pat|o?auth|sas|sig|signature")
_SERVICES = _any_of(
    "access account admin api app auth aws azure client comet db deploy encryption ftp gh github gitlab gpg hf hub"
    " licen[cs]e mysql neptune openai pg priv private proxy redis registry secret service signing smtp ssh sas"
    " subscription wandb"
)
_OF_A_SERVICE = re.compile(rf"(?:\w*api|{_SERVICES}+)(?:tokens?|keys?|pass|pw|pat|auth)")
_OF_TRAINING = re.compile(
    _any_of(
        "audio backward blank bos cache caption checkpoint ckpt class cls column content data dict end eod eos eot"
        " eval feature first forward group high id image index initializer input instance label last loss low mask max"
        " metric min model monitor multi next num output pad padding per placeholder primary prompt query register"
        " second sep single sort sos special split start state stop target text train two unk val video vision"
    )
)
_PROPERTIES = re.compile(
    _any_of(
        "backend count dim dir dropout enabled env file folder format helper json len length limit method mode name"
        " path prob py rate ratio sh size sock stdin timeout toml txt type ya?ml"
    )
)
_SWITCH = re.compile(r"(?i)true|false|yes|no|on|off|none|null|[01]|")
_NUMBER_OR_SPECIAL_TOKEN = re.compile(r"-?\d{1,5}|-?\d*\.\d+|\d+e-?\d+|<.*>|\[[A-Z]+\]")


def names_a_secret(name: str, value: str, variable: bool = False) -> bool:
    """Whether the name marks that value as one. Among variables, a `key` is a secret more often than among flags."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    if not words or _SWITCH.fullmatch(value):
        return False
    pairs = list(zip(["", *words], words, strict=False))
    sure = any(_is_sure(word) or _is_sure_pair(before, word) for before, word in pairs)
    if not sure and not any(map(_AMBIGUOUS.fullmatch, words)):
        return False
    before, last = pairs[-1]
    if _PROPERTIES.fullmatch(last):  # as in key_dim and TOKEN_FILE
        return not value.startswith(("/", ".", "~")) and (_looks_random(value) or (sure and value.startswith("{")))
    if sure:
        return True
    usual = variable or name == "--key" or last not in ("key", "sig", "signature")
    if usual and _AMBIGUOUS.fullmatch(last) and not last.endswith(("keys", "tokens")):
        is_pin = last in ("pass", "pw") and value.isdecimal() and len(value) >= 4
        if not _OF_TRAINING.fullmatch(before) and not _OF_TRAINING.fullmatch(last.removesuffix("token")):
            return is_pin or not _NUMBER_OR_SPECIAL_TOKEN.fullmatch(value)
    return _looks_random(value)


def _is_sure(word: str) -> bool:
    return bool(_SURE.fullmatch(word) or _OF_A_SERVICE.fullmatch(word))


def _is_sure_pair(before: str, word: str) -> bool:
    return bool(_OF_A_SERVICE.fullmatch(before + word) or re.fullmatch(r"conn\w*str(ing)?|hookurl", before + word))


def _looks_random(value: str) -> bool:
    """Unlike `val_loss`, `resnet50v2` and `MultiHeadAttention`."""
    runs = re.findall(r"[A-Za-z0-9]{12,}", value)
    return any(not re.fullmatch(r"(?:[a-z]{1,19}+)?(?:[A-Z][a-z]{2,19}+)*+\d{0,4}|[A-Z]{1,19}", run) for run in runs)
