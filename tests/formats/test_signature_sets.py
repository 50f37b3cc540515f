import gzip

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlbp.errors import DistlbpError
from distlbp.formats import files
from distlbp.formats.signature_sets import read_signature_set, write_signature_set
from distlbp.locations import Location

THREE_FORMS = """<biometric-signature-set xmlns="urn:any">
 <biometric-signature name="007"><presentation file-name="a\\1.jpg"/></biometric-signature>
 <complex-biometric-signature name="007">
  <presentation name="r2" file-name="2.jpg"/><presentation name="r3" file-name="3.jpg"/>
 </complex-biometric-signature>
 <complex-biometric-signature name="NA"><complex-presentation name="r4">
  <presentation-component name="c"><data file-name="4.jpg"/></presentation-component>
 </complex-presentation></complex-biometric-signature>
</biometric-signature-set>"""


def read(data, name="set.xml"):
    location = Location.of(f"memory://signatures/{name}")
    location.write(data if isinstance(data, bytes) else data.encode())
    return read_signature_set(location)


def test_three_forms():
    assert read(THREE_FORMS).to_dict("list") == {
        "path": ["a/1.jpg", "2.jpg", "3.jpg", "4.jpg"],
        "subject": ["007", "007", "007", "NA"],
        "template": ["0", "1", "1", "2"],
        "recording": ["", "r2", "r3", "r4"],
    }


FAULTS = {
    "not a signature set": "<html/>",
    "holds no": "<biometric-signature-set/>",
    "signature 1 .007. has no file-name": THREE_FORMS.replace('file-name="a', 'x="'),
    "signature 3 .NA. has no file-name": THREE_FORMS.replace('file-name="4', 'x="'),
    "signature 3 has no name": THREE_FORMS.replace('name="NA"', ""),
    "declares XML entities": '<!DOCTYPE x [<!ENTITY a "b">]>' + THREE_FORMS,
    "not well-formed": '<?xml version="1.0" encoding="other"?>' + THREE_FORMS,
    "nests more than": "<biometric-signature-set>" * 100,
    "too large": "<biometric-signature-set>" + " " * 2**21,
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(message):
    with pytest.raises(DistlbpError, match=f"set.xml.*{message}"):
        read(FAULTS[message])


def test_the_size_limit_counts_unpacked_bytes(monkeypatch):
    packed = gzip.compress(THREE_FORMS.encode())
    assert len(read(packed, "set.xml.gz")) == 4
    monkeypatch.setattr(files, "MAX_XML_BYTES", len(packed))
    with pytest.raises(DistlbpError, match="too large"):
        read(packed, "set.xml.gz")


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_a_truncated_file_is_refused(share, is_packed):
    data = gzip.compress(THREE_FORMS.encode()) if is_packed else THREE_FORMS.encode()
    with pytest.raises(DistlbpError):
        read(data[: int(share * len(data))], "set.xml" + ".gz" * is_packed)


NAMES = st.text("a<>&\"' é\n", min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(NAMES, st.lists(NAMES, min_size=1)), min_size=1), st.booleans())
def test_a_written_set_reads_back(signatures, is_packed):
    rows = [(p, s, str(n), p) for n, (s, paths) in enumerate(signatures) for p in paths]
    table = pd.DataFrame(rows, columns=["path", "subject", "template", "recording"])
    path = "memory://signatures/out.xml" + ".gz" * is_packed
    write_signature_set(table, path)
    pd.testing.assert_frame_equal(read_signature_set(path), table)


def test_templates_are_gathered_and_blanks_are_not(tmp_path):
    table = pd.DataFrame({"path": list("abcde"), "subject": list("sssst")})
    write_signature_set(table.assign(template=["x", "", "x", "", "x"]), tmp_path / "a.xml")
    found = read_signature_set(tmp_path / "a.xml")
    assert ("".join(found["path"]), "".join(found["template"])) == ("acbde", "00123")


@pytest.mark.parametrize(
    ("name", "images", "subjects", "signatures"),
    [
        ("FRGC-1.xml.gz", 16028, 466, 16028),
        ("FRGC-2.xml.gz", 16028, 466, 4007),
        ("FRGC-4_query.xml.gz", 8014, 466, 8014),
        ("fa.xml", 1196, 1196, 1196),
        ("fb.xml", 1195, 1195, 1195),
        ("fc.xml", 194, 194, 194),
        ("dup1.xml", 722, 243, 722),
        ("dup2.xml", 234, 75, 234),
    ],
)
def test_real_lists(shared, name, images, subjects, signatures):
    table = read_signature_set(shared / "format-samples/openbr" / name)
    assert (len(table), *table[["subject", "template"]].nunique()) == (images, subjects, signatures)
