"""The bare work: decode each photo of a folder, and run a model on it. Usage: MODEL FOLDER COUNT"""

import sys
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
[taken] = session.get_inputs()
kind = np.float16 if taken.type == "tensor(float16)" else np.float32
for photo in sorted(Path(sys.argv[2]).rglob("*.jpg"))[: int(sys.argv[3])]:
    pixels = cv2.dnn.blobFromImage(cv2.imread(str(photo)), 1 / 255, taken.shape[:1:-1], swapRB=True)
    session.run(None, {taken.name: pixels.astype(kind, copy=False)})
