"""What a user would write in place of a small run: OpenCV's LBPH on a manifest's test faces."""

import csv
import sys
from pathlib import Path

import cv2
import numpy as np
from sklearn.metrics import roc_curve

manifest = Path(sys.argv[1])
with manifest.open() as lines:
    rows = list(csv.DictReader(lines))
images = [cv2.imread(str(manifest.parent / row["path"]), cv2.IMREAD_GRAYSCALE) for row in rows]
tested = [index for index, row in enumerate(rows) if row["split"] == "test"]
subjects = np.unique([rows[index]["subject"] for index in tested], return_inverse=True)[1]
recognizer = cv2.face.LBPHFaceRecognizer_create()
recognizer.train([images[index] for index in tested], subjects)
histograms = recognizer.getHistograms()
first, second = np.triu_indices(len(tested), 1)
pairs = zip(first, second, strict=True)
scores = [-cv2.compareHist(histograms[a], histograms[b], cv2.HISTCMP_CHISQR_ALT) for a, b in pairs]
far, vr, _ = roc_curve(subjects[first] == subjects[second], scores)
print(np.interp(0.001, far, vr))
