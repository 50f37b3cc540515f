"""Folders laid out like FRGC, FERET and CAS-PEAL, with any faces in them.

Each builder takes ``draw(subject, shot) -> (image, eyes)``: both numbers count from 0, the image
is uint8 (height, width), and the eyes are x and y of the eye with the smaller x, then of the
other. `samples` is a folder with the real lists in ``openbr/``; without it, lists are made up.

The files are written here, not by distlbp, so that a reader cannot agree with its writer's fault.
"""

import gzip
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

FERET_LISTS = ("fa", "fb", "fc", "dup1", "dup2")
CAS_PEAL_SETS = ("Accessory", "Aging", "Background", "Distance", "Expression", "Lighting")


def tiny_face(subject, shot):
    """No face at all, but quick, and its eyes say which picture it is."""
    return np.full((8, 8), subject % 256, np.uint8), (subject, shot, subject + 40, shot + 1)


class _Studio:
    """Saves each path once, and remembers its eyes."""

    def __init__(self, root, draw):
        self.root, self.draw = Path(root), draw
        self.numbers, self.shots, self.eyes = {}, Counter(), {}

    def photograph(self, subject, path):
        if path not in self.eyes:
            number = self.numbers.setdefault(subject, len(self.numbers))
            image, eyes = self.draw(number, self.shots[subject])
            self.shots[subject] += 1
            self.eyes[path] = [round(float(value)) for value in np.ravel(eyes)[:4]]
            Image.fromarray(image).save(self.file(path), quality=95)
        return self.eyes[path]

    def file(self, path):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        return file

    def write(self, path, lines, newline="\n"):
        self.file(path).write_bytes("".join(line + newline for line in lines).encode())


def _signature_set(signatures):
    yield '<biometric-signature-set xmlns="http://www.bee-biometrics.org/schemas/sigset/0.1">'
    for subject, images in signatures:
        tag = "complex-biometric-signature" if len(images) > 1 else "biometric-signature"
        yield f'<{tag} name="{subject}">'
        yield from (f'<presentation name="{name}" file-name="{path}"/>' for name, path in images)
        yield f"</{tag}>"
    yield "</biometric-signature-set>"


def _real_signatures(file):
    text = gzip.decompress(file.read_bytes()).decode()
    return [
        (subject, re.findall(r'<presentation name="(\w+)".*?file-name="([^"]+)"', body))
        for subject, body in re.findall(r'signature name="(\w+)">(.*?)</', text, re.DOTALL)
    ]


def _made_up_signatures(subjects, folders, shots, per_signature=1):
    signatures = []
    for visit, folder in enumerate(folders):
        for subject in subjects:
            names = [f"{subject[-5:]}d{folder[7]}{visit}{shot}" for shot in shots]
            images = [(f"nd1R{name}", f"nd1/{folder}/{name}.jpg") for name in names]
            for start in range(0, len(images), per_signature):
                signatures.append((subject, images[start : start + per_signature]))
    return signatures


def _write_frgc_masks(studio, folder, query, target):
    """I: within a semester. II: all. III: Fall targets against Spring queries."""

    def columns(signatures):
        rows = [(int(s[-5:]), "Spring" in images[0][1], images[0][1]) for s, images in signatures]
        return map(np.array, zip(*rows, strict=True))

    subjects, springs, paths = columns(target)
    position = {path: index for index, path in enumerate(paths)}
    for name in ("I", "II", "III"):
        with studio.file(f"{folder}/mask{name}.mtx").open("wb") as file:
            file.write(f"M2\ntarget.xml\nquery.xml\nMB {len(query)} {len(target)} ".encode())
            file.write(b"\x78\x56\x34\x12\n")
            for subject, is_spring, path in zip(*columns(query), strict=True):
                kept = {"I": springs == is_spring, "II": True, "III": ~springs & is_spring}[name]
                row = (np.where(subjects == subject, 0xFF, 0x7F) * kept).astype(np.uint8)
                if path in position:
                    row[position[path]] = 0
                file.write(row.tobytes())


def build_frgc(root, draw=tiny_face, *, samples=None, experiments=(1, 2, 4), subjects=6):
    """Write an FRGC folder, and return each image's eyes by path.

    `subjects` are trained on, half of whom are also tested; made-up lists test as many.
    With the real lists, the masks take 770 MB for Experiment 1, 48 MB for 2 and 385 MB for 4.
    """
    studio, base = _Studio(root, draw), "BEE_DIST/FRGC2.0"
    if samples:
        targets, templates, queries = (
            _real_signatures(Path(samples, "openbr", f"FRGC-{name}.xml.gz"))
            for name in ("1", "2", "4_query")
        )
    else:
        people = [f"nd1S9{n:04}" for n in range(subjects)]
        visits = ["Fall2003"] * 2 + ["Spring2004"] * 2
        targets = _made_up_signatures(people, visits, range(4))
        templates = _made_up_signatures(people, visits, range(4), per_signature=4)
        queries = _made_up_signatures(people, visits, range(4, 6))
    recurring = list(dict.fromkeys(subject for subject, _ in targets))[: subjects // 2]
    trained = recurring + [f"nd1S8{n:04}" for n in range(subjects - len(recurring))]
    training = _made_up_signatures(trained, ["Fall2002/2002-241"], range(6))

    lists = {"1_Training": training}
    pairs = {1: (targets, targets), 2: (templates, templates), 4: (queries, targets)}
    for experiment in experiments:
        query, target = pairs[experiment]
        lists[f"{experiment}_Target"] = target
        if query is not target:
            lists[f"{experiment}_Query"] = query
        _write_frgc_masks(studio, f"{base}/Experiment{experiment}/output", query, target)

    recordings = {}
    for name, signatures in lists.items():
        file = f"{base}/signature_sets/experiments/FRGC_Exp_2.0.{name}.xml"
        studio.write(file, _signature_set(signatures))
        for subject, images in signatures:
            for recording, path in images:
                on_disk = path.replace(".jpg", ".JPG") if "Fall2002" in path else path
                recordings[recording] = subject, studio.photograph(subject, on_disk)
    lines = ["<CoordinateData>"]
    for index, (recording, (subject, eyes)) in enumerate(recordings.items()):
        # The real file has some eyes under each other's label.
        right, left = (eyes[2:], eyes[:2]) if index % 7 == 3 else (eyes[:2], eyes[2:])
        lines.append(
            f'<Recording recording_id="{recording}" subject_id="{subject}">'
            f'<LeftEyeCenter x="{left[0]}" y="{left[1]}"/>'
            f'<RightEyeCenter x="{right[0]}" y="{right[1]}"/></Recording>'
        )
    lines += ['<Recording recording_id="nd1R0" subject_id="nd1S0"/>', "</CoordinateData>"]
    studio.write(f"{base}/metadata/FRGC_2.0_Metadata.xml", lines)
    return studio.eyes


def build_feret(root, draw=tiny_face, *, samples=None, subjects=12, training_list=True):
    """Write a grey FERET folder, and return each image's eyes by path.

    The training list is made up: the fa and fb images of every fourth subject.
    """
    studio = _Studio(root, draw)
    if samples:
        lists = {}
        for name in FERET_LISTS:
            copy = shutil.copy(Path(samples, "openbr", f"{name}.xml"), studio.file(f"{name}.xml"))
            lists[name] = re.findall(r'file-name="(\w+)\.tif"', copy.read_text())
    else:
        people = [f"{90001 + n}" for n in range(subjects)]
        later = [f"{person}fa010_960620" for person in people[1::8]]
        lists = {
            "fa": [f"{person}fa010_930831" for person in people],
            "fb": [f"{person}fb010_930831" for person in people],
            "fc": [f"{person}bk010_960521" for person in people[3::4]],
            "dup1": [f"{person}fa010a_940422" for person in people[1::4]] + later,
            "dup2": later,
        }
        for name, stems in lists.items():
            studio.write(f"lists/{name}.txt", (f"{stem}.tif" for stem in stems))
    lines = []
    for stem in sorted({stem for stems in lists.values() for stem in stems}):
        eyes = studio.photograph(stem[:5], f"data/{stem}.tif")
        lines.append(f"{stem}   {' '.join(map(str, eyes))}   1 2   3 4   ")
    studio.write("coords.3368", lines)
    if training_list:
        second = {stem[:5]: f"{stem}.sfi" for stem in lists["fb"]}
        rows = (f"{stem}.sfi {second.get(stem[:5], '')}" for stem in lists["fa"][::4])
        studio.write("lists/feret_training.srt", rows)
    return studio.eyes


def build_cas_peal(root, draw=tiny_face, *, subjects=8):
    """Write a CAS-PEAL-R1 folder, and return each image's eyes by path.

    Training has four images of every second subject, the gallery's among them.
    """
    studio = _Studio(root, draw)
    eye_files, lists = {}, {}
    for subject in range(subjects):
        person = f"{'FM'[subject % 2]}Y_{9001 + subject:06}"
        for index, folder in enumerate(("Normal", *CAS_PEAL_SETS)):
            stem = f"{person}_IEU+00_PM+00_EN_A{index}_D0_T0_BB_M0_R0_S0"
            eyes = studio.photograph(subject, f"FRONTAL/{folder}/{stem}.tif")
            eye_files.setdefault(folder, []).append(f"{stem} {' '.join(map(str, eyes))}")
            names = [f"Probe Sets/Probe Set_{folder}" if index else "Gallery/Gallery"]
            if subject % 2 == 0 and index % 2 == 0:
                names = ["Training Set/Training Set"] + names * (index == 0)
            for name in names:
                lists.setdefault(name, []).append(f"FRONTAL\\{folder}\\{stem}")
    for folder, lines in eye_files.items():
        studio.write(f"FRONTAL/{folder}/FaceFP_2.txt", lines, "\r\n")
    for name, lines in lists.items():
        studio.write(f"Evaluation Prototype/{name}.txt", lines, "\r\n")
    return studio.eyes
