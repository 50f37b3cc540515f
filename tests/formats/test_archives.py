import gzip
import io
import shutil
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile

import pandas as pd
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
    code = "import sys, distlbp.images.pictures as p; p.grey_pixels(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, read_source(archive)["location"][0]], check=True)


@pytest.mark.parametrize("url", ["{}", "zip::{}"])
@pytest.mark.parametrize(("subject", "encoding"), [("José李明", "utf-8"), ("José", "cp437")])
def test_a_zip_that_does_not_mark_the_encoding_of_its_names(tmp_path, url, subject, encoding):
    name = subject.encode(encoding)
    stand_in = "x" * len(name)  # zipfile would mark any other name as UTF-8.
    file = tmp_path / "faces.zip"
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(f"{stand_in}/1.png", b"image")
    file.write_bytes(file.read_bytes().replace(stand_in.encode(), name))
    table = read_source(url.format(file))
    assert table["subject"].tolist() == [subject]
    assert Location(table["location"][0]).read() == b"image"


def test_listing_a_zip_does_not_unpack_a_video_in_it(tmp_path):
    size = 2**24
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("Ann/1.png", b"image")
        archive.writestr("Ann/clip.mp4", bytes(size))
    read_source(tmp_path / "a.zip")  # The first call imports libraries.
    tracemalloc.start()
    try:
        assert read_source(tmp_path / "a.zip")["path"].tolist() == ["Ann/1.png"]
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()


IMAGES = [b"\x89PNG\r\n\x1a\n" + bytes([number]) for number in range(3)]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["a.png", "b/b.png", "c.png"], ["a.png", "b/b.png", "c.png"]),
        (["1.png", "1.png", None], ["00000.png", "00001.png", "00002.png"]),
        (None, ["00000.png", "00001.png", "00002.png"]),
    ],
)
def test_a_parquet_image_set(tmp_path, paths, expected):
    images = IMAGES
    if paths:
        images = [{"bytes": data, "path": path} for data, path in zip(IMAGES, paths, strict=True)]
    pd.DataFrame({"image": images, "label": [4, 4, 9]}).to_parquet(tmp_path / "train.parquet")
    table = read_source(tmp_path / "train.parquet")
    assert table["path"].tolist() == expected
    assert table["subject"].tolist() == ["4", "4", "9"]
    assert [Location(url).read() for url in table["location"]] == IMAGES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tar", tar_of({"0.cls": b"1", "0.jpg": b"x"}), "WebDataset shard.*manifest"),
        ("train.rec", b"\x0a#\xd7\xce" + bytes(20), "MXNet RecordIO.*folder"),
        ("a.lst", b"0\t0.000000\ta/1.jpg\n", "MXNet.*index, subject and path"),
        ("a.lst", b"1\ta/1.jpg\t0\n", "insightface.*aligned, path and subject"),
    ],
    ids=["WebDataset", "RecordIO", "im2rec", "insightface"],
)
def test_other_image_sets_are_named_with_what_to_convert_them_to(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DistlbpError, match=message):
        read_source(tmp_path / name)
