import gzip
import io
import shutil
import subprocess
import sys
import tarfile

import pytest

import distlbp
from distlbp.errors import DistlbpError
from distlbp.formats.sources import read_source
from distlbp.locations import Location


def tar_of(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("top", ["images", "."])
def test_an_archive_is_its_folder(drawn, tmp_path, kind, top):
    folder = drawn.parent / "images"
    root = folder if top == "." else drawn.parent
    table = read_source(shutil.make_archive(tmp_path / "my! 50%", kind, root, top))
    assert table[["path", "subject"]].equals(read_source(folder)[["path", "subject"]])
    for path, location in zip(table["path"], table["location"], strict=True):
        assert Location.of(location).read() == (folder / path).read_bytes()


def test_a_packed_tar_is_read_in_any_order_without_starting_again(rng):
    class Counted(io.BytesIO):
        def read(self, size=-1):
            sizes.append(len(data := super().read(size)))
            return data

    files = {f"s{n}/1.png": rng.bytes(100_000) for n in rng.permutation(60)}
    plain, sizes = tar_of(files), []
    packed = gzip.compress(plain[:1_234_567], 1) + gzip.compress(plain[1_234_567:], 1) + bytes(9)
    (archive := Location.of("memory://archives/faces.tgz")).write(packed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Location, "open", lambda self, **options: Counted(packed))
        table = read_source(archive)
    found = {row.path: Location(row.location).read() for row in table.itertuples()}
    assert found == files
    assert len(packed) < sum(sizes) < 6 * len(packed)  # From the start each time: 15 to 30.


@pytest.mark.parametrize(("name", "pack"), [("a.tar", bytes), ("a.tgz", gzip.compress)])
@pytest.mark.parametrize("share", [0.1, 0.5])
def test_half_an_archive_is_refused(tmp_path, rng, name, pack, share):
    data = pack(tar_of({f"s{n}/1.png": rng.bytes(1536) for n in range(20)}))
    (tmp_path / name).write_bytes(data[: int(len(data) * share)])
    with pytest.raises(DistlbpError, match="not a whole"):
        read_source(tmp_path / name)


def test_a_replaced_archive_is_read_again(tmp_path):
    for name in ("Ann", "Bo"):
        (tmp_path / "a.tar").write_bytes(tar_of({f"all/{name}/1.png": b"x" * 9000 * len(name)}))
        assert read_source(tmp_path / "a.tar")["subject"].tolist() == [name]


@pytest.mark.slow
def test_ingest_and_another_process_read_an_archive(drawn, tmp_path):
    archive = shutil.make_archive(tmp_path / "faces", "gztar", drawn.parent, "images")
    packed = distlbp.ingest(archive, tmp_path / "a")
    assert packed.equals(distlbp.ingest(drawn.parent / "images", tmp_path / "b"))
    code = "import sys, distlbp.stages.photos as p; p.grey_pixels(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, read_source(archive)["location"][0]], check=True)
