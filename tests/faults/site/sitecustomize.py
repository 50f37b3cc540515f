"""Loaded by every Python that a fault test starts: logs file operations, and halts at traps."""

import fnmatch
import glob
import json
import os
import sys
import time

_TRAPS, _OUT = os.environ["FAULT_TRAPS"], os.environ["FAULT_OUT"] + "/"
_HOST = os.uname().nodename


def _audit(event, arguments):
    # A file is written under another name, and then renamed.
    if event == "os.rename":
        _observe("write", arguments[1])
    elif event == "open" and arguments[1] == "r":
        _observe("read", arguments[0])
    elif event == "open" and arguments[1] == "w":
        _observe("begin", arguments[0])


def _observe(action, path):
    if not str(path).startswith(_OUT):
        return
    path = str(path).removeprefix(_OUT)
    with open(f"{_TRAPS}/journal.{_HOST}", "a") as journal:
        journal.write(json.dumps([os.getpid(), action, path]) + "\n")
    for trap in glob.glob(f"{glob.escape(_TRAPS)}/*.set"):
        sprung = f"{trap.removesuffix('.set')}.{os.getpid()}.{_HOST}.sprung"
        try:
            with open(trap) as stream:
                wanted, pattern, after = json.load(stream)
            if wanted != action or not fnmatch.fnmatch(path, pattern):
                continue
            if not glob.glob(glob.escape(_OUT) + after):
                continue
            os.rename(trap, sprung)
        except FileNotFoundError:  # Another process sprang it.
            continue
        while os.path.exists(sprung):
            time.sleep(0.02)


sys.addaudithook(_audit)
