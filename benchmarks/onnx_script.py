"""What a user would write to embed a manifest's photos: a loop of OpenCV and ONNX Runtime."""

import csv
import sys
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

BATCH = 32
POINTS = ("eye1", "eye2", "nose", "mouth1", "mouth2")
TEMPLATE_X = [38.2946, 73.5318, 56.0252, 41.5493, 70.7299]
TEMPLATE_Y = [51.6963, 51.5014, 71.7366, 92.3655, 92.2041]

manifest, network, out = map(Path, sys.argv[1:])
session = onnxruntime.InferenceSession(network)
name = session.get_inputs()[0].name
side = session.get_inputs()[0].shape[-1]
template = (np.array(TEMPLATE_X) + 1j * np.array(TEMPLATE_Y)) * side / 112


def crop(row):
    # In complex numbers, a similarity is a straight line.
    points = [complex(float(row[f"{point}_x"]), float(row[f"{point}_y"])) for point in POINTS]
    turn, shift = np.polyfit(points, template, 1)
    matrix = np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]])
    photo = cv2.imread(str(manifest.parent / row["path"]))
    return cv2.warpAffine(photo, matrix, (side, side), borderMode=cv2.BORDER_REPLICATE)


with manifest.open() as lines:
    rows = list(csv.DictReader(lines))
embeddings = []
for start in range(0, len(rows), BATCH):
    crops = [crop(row) for row in rows[start : start + BATCH]]
    images = cv2.dnn.blobFromImages(crops, 1 / 128, mean=(127.5,) * 3, swapRB=True)
    embeddings.append(session.run(None, {name: images})[0])
np.save(out, np.concatenate(embeddings))
