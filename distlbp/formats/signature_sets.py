"""BEE signature sets: the XML lists that give a matrix its rows and columns."""

import re
from xml.sax.saxutils import quoteattr

import pandas as pd

from distlbp.errors import DistlbpError
from distlbp.formats.columns import plain_text
from distlbp.formats.files import counted, log_reading, packing, xml_elements
from distlbp.locations import Location, PathLike

_ROOT = "biometric-signature-set"
_SIMPLE = "biometric-signature"
_COMPLEX = "complex-biometric-signature"
_NAMESPACE = "http://www.bee-biometrics.org/schemas/sigset/0.1"
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def read_signature_set(path: PathLike) -> pd.DataFrame:
    """Read a set of simple, complex or nested signatures, plain or ``.gz``.

    Returns
    -------
    pandas.DataFrame
        One row per image, in the file's order, with the text columns `path`, `subject`,
        `template` (the signature's position from 0, which is its row or column in a matrix)
        and `recording` (the presentation's name, or ``""``).
    """
    location = Location.of(path)
    rows: list[tuple[str, str, str, str]] = []
    signatures = 0
    subject = ""
    recording = ""

    def check_last_signature() -> None:
        has_image = bool(rows) and rows[-1][2] == str(signatures - 1)
        if signatures and not has_image:
            raise DistlbpError(f"{location}: signature {signatures} ({subject}) has no file-name.")

    for tag, attributes, depth in xml_elements(location):
        if depth == 0 and tag != _ROOT:
            raise DistlbpError(f"{location} is not a signature set: <{tag}> is not <{_ROOT}>.")
        if depth == 1:
            check_last_signature()
            subject = ""
            recording = ""
            if tag in (_SIMPLE, _COMPLEX):
                signatures += 1
                subject = plain_text(attributes.get("name", "")).strip()
                if not subject:
                    raise DistlbpError(f"{location}: signature {signatures} has no name.")
        elif subject:
            if tag in ("presentation", "complex-presentation"):
                recording = attributes.get("name", "").strip()
            if name := attributes.get("file-name", "").strip():
                rows.append((name.replace("\\", "/"), subject, str(signatures - 1), recording))
    check_last_signature()
    if not rows:
        raise DistlbpError(f"{location} holds no <biometric-signature>.")
    log_reading(location, f"{counted(signatures, 'signature')} of {counted(len(rows), 'image')}")
    return pd.DataFrame(rows, columns=["path", "subject", "template", "recording"], dtype=str)


def write_signature_set(table: pd.DataFrame, path: PathLike) -> None:
    """Write `path` and `subject`, and `recording` if the table has it.

    Rows with the same split, subject and template form one complex signature, at the place of
    the first. A row with no template is a signature of its own.
    """
    location = Location.of(path)
    columns = table.reindex(
        columns=["split", "subject", "template", "path", "recording"], fill_value=""
    )
    signatures: dict[tuple[str, str, str | int], list[str]] = {}
    for row, (split, subject, template, name, recording) in enumerate(columns.to_numpy(object)):
        if _NOT_XML.search(subject + name + recording):
            raise DistlbpError(
                f"Cannot write {location}: XML cannot hold the control character "
                f"in {name!r} of {subject!r}. Rename it."
            )
        named = f"name={quoteattr(recording)} " if recording else ""
        signatures.setdefault((split, subject, template or row), []).append(
            f'  <presentation {named}modality="face" file-name={quoteattr(name)}/>\n'
        )
    with packing(location) as stream:
        stream.write(b'<?xml version="1.0" encoding="UTF-8"?>\n')
        stream.write(f'<{_ROOT} xmlns="{_NAMESPACE}">\n'.encode())
        for (_, subject, _), presentations in signatures.items():
            tag = _COMPLEX if len(presentations) > 1 else _SIMPLE
            body = "".join(presentations)
            stream.write(f" <{tag} name={quoteattr(subject)}>\n{body} </{tag}>\n".encode())
        stream.write(f"</{_ROOT}>\n".encode())
