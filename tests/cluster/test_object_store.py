"""Locations behave alike on a disk and in a bucket."""

import gc

import pytest
from servers import free_port

from distlbp.errors import DistlbpError
from distlbp.locations import Location

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def root(request):
    return Location.of(request.getfixturevalue("s3" if request.param == "s3" else "tmp_path"))


def test_writing_reading_and_listing(root):
    (root / "a/x y").write(b"one", memoryview(b"two"))
    (root / "a/empty").write()
    (root / "a/torn.partial").write(b"?")
    with (root / "a/b/streamed").create() as stream:
        stream.write(b"0123")
    assert (root / "a").names() == ["b", "empty", "x y"]
    assert (root / "a/x y").names() == (root / "none").names() == []
    assert ((root / "a/x y").read(), (root / "a/empty").size()) == (b"onetwo", 0)
    assert [(root / name).is_folder() for name in ("a", "a/empty", "none")] == [True, False, False]
    with (root / "a/b/streamed").open() as stream:
        stream.seek(2)
        assert stream.read() == b"23"
    with pytest.raises(FileNotFoundError):
        (root / "none").read()


def test_a_failed_write_keeps_the_old_file(root):
    def write_half(error):
        with file.create() as stream:
            stream.write(b"half")
            raise error

    file = root / "file"
    file.write(b"old")
    with pytest.raises(DistlbpError, match=r"Cannot write .*file: No space left"):
        write_half(OSError(28, "No space left"))
    with pytest.raises(KeyError):
        write_half(KeyError())
    gc.collect()
    assert file.read() == b"old"
    assert len(root.filesystem.find(root.url)) == 1


def test_move_and_remove_take_names_literally(root):
    for name in "run[1]/a", "run[1]/b/*", "run1/a", "run[1]x/a":
        (root / name).write(name.encode())
    (root / "run[1]").move(root / "old/run[1]")
    assert root.names() == ["old", "run1", "run[1]x"]
    assert (root / "old/run[1]/b/*").read() == b"run[1]/b/*"
    (root / "old/run[1]/a").move(root / "run[1]/a")
    assert (root / "run[1]/a").read() == b"run[1]/a"
    for name in "run[1]", "old", "none":
        (root / name).remove()
    assert root.names() == ["run1", "run[1]x"]
    assert (root / "run1/a").read() == b"run1/a"
    with pytest.raises(FileNotFoundError):
        (root / "none").move(root / "other")


@pytest.mark.slow
def test_a_missing_bucket_and_a_folder_marker(s3):
    with pytest.raises(DistlbpError, match=r"Cannot write .*bucket does not exist"):
        Location(f"{s3}-typo/file").write(b"")
    folder = Location(f"{s3}/out")
    folder.filesystem.call_s3("put_object", Bucket=s3.removeprefix("s3://"), Key="out/")
    assert folder.names() == []


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["credentials", "connect"])
def test_an_unreachable_store_is_never_taken_for_an_empty_one(s3, monkeypatch, fault):
    def stream():
        with file.create() as stream:
            stream.write(b"data")

    file = Location(f"{s3}/file")
    file.filesystem.clear_instance_cache()
    if fault == "credentials":
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    else:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    reads = file.exists, file.is_folder, file.size, file.names, file.open, file.read
    for action in *reads, file.write, stream, file.remove, lambda: file.move(file / "x"):
        with pytest.raises(DistlbpError, match=f"Cannot reach {file}.*{fault}"):
            action()
    gc.collect()
